/** An answer under Probabilities: its tokens, or why they are not shown. */

import { h, setText } from "../shared/dom";
import type { Place, Services } from "./rows";
import type { Cluster, Entry } from "./state";
import { Tokens } from "./tokens";

const UNKNOWN = "This answer came as text, so its tokens and their probabilities are not known.";

export class Probabilities {
  readonly tokens = new Tokens((position, element) => {
    if (this.#place) this.services.openToken({ ...this.#place, position, element });
  });
  readonly note = h("p", { class: "exo-unscored exo-muted" });
  #place: { entry: number; turn: number } | null = null;
  /** Of an answer from a file, as the kernel gave them. */
  #fetched: { entry: Entry; clusters: Cluster[]; note: string } | null = null;

  constructor(
    private readonly services: Services,
    private readonly redraw: () => void,
  ) {}

  /** Returns whether the tokens take the place of the text. */
  update(entry: Entry, { index, turn, showsTokens }: Place): boolean {
    this.#place = { entry: index, turn };
    if (!showsTokens && !this.#fetched?.clusters.length) this.#fetched = null; // switching on tries again
    if (showsTokens && entry.isFromFile && this.#fetched?.entry !== entry) void this.#fetch(entry, index);
    const fetched = this.#fetched?.entry === entry ? this.#fetched : null;
    const clusters = showsTokens ? (fetched?.clusters ?? entry.clusters) : [];
    const isUnknown = entry.tokenCount === null && Boolean(entry.text || entry.reasoning);
    const note = !showsTokens ? "" : isUnknown ? UNKNOWN : (fetched?.note ?? "");
    setText(this.note, note);
    this.note.hidden = !note;
    this.tokens.element.hidden = !clusters.length;
    if (showsTokens) this.tokens.update(clusters);
    return clusters.length > 0;
  }

  async #fetch(entry: Entry, index: number): Promise<void> {
    const fetched = { entry, clusters: [] as Cluster[], note: "Finding its tokens…" };
    this.#fetched = fetched;
    try {
      fetched.clusters = await this.services.session.call<Cluster[]>({ kind: "tokens", entry: index });
      fetched.note = "";
    } catch (error) {
      fetched.note = (error as Error).message;
    }
    this.redraw();
  }
}
