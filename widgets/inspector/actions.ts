/** The selection, what can be done with it, and what came of that. */

import { button, icon } from "../shared/controls";
import { fill, h, setText } from "../shared/dom";
import { counted } from "../shared/format";
import { caretLeftIcon, cutIcon, duplicateIcon, undoIcon } from "../shared/icons";
import { enable } from "./controls";
import type { Link } from "./link";
import { type Outcome, outcomeParts } from "./outcome";
import type { Sheet } from "./sheet";
import { quoted, size, whole } from "./words";

const ACTIONS = {
  evict: [cutIcon, "Evict", "Drop the selected tokens from every layer (Delete)"],
  rewind: [caretLeftIcon, "Rewind", "Drop everything after the selection"],
  fork: [duplicateIcon, "Fork", "Copy the cache, up to the end of the selection, into a new variable"],
  undo: [undoIcon, "Undo", "Take back the last eviction or rewind"],
} as const;
type Name = keyof typeof ACTIONS;

export class Actions {
  readonly element: HTMLElement;
  private readonly summary = h("span", { class: "exo-summary" });
  private readonly kept = h("span");
  private readonly keeping: HTMLElement;
  private readonly buttons = new Map<Name, HTMLElement>();
  private sheet: Sheet | undefined;
  private positions: number[] = [];

  constructor(private readonly link: Link) {
    for (const name of Object.keys(ACTIONS) as Name[]) {
      const [source, text, title] = ACTIONS[name];
      this.buttons.set(
        name,
        Object.assign(
          button([icon(source), text], () => this.act(name)),
          { title },
        ),
      );
    }
    const release = h(
      "button",
      { type: "button", class: "exo-link", onclick: () => link.request("forget") },
      "Release",
    );
    this.keeping = h("div", { class: "exo-keeping exo-muted" }, this.kept, release);
    const outcome = h("div", { class: "exo-outcome" });
    const group = h(
      "div",
      { class: "exo-buttons", role: "group", "aria-label": "Actions" },
      ...this.buttons.values(),
    );
    this.element = h("div", {}, h("div", { class: "exo-bar" }, this.summary, group), outcome, this.keeping);
    const withoutUndo = (action: object) => link.request("act", { ...action, undoable: false });
    link.watch(["outcome"], () => fill(outcome, ...outcomeParts(link.get<Outcome>("outcome"), withoutUndo)));
    link.watch(["undo", "gone", "growing"], () => this.update());
  }

  select(sheet: Sheet, positions: number[]): void {
    [this.sheet, this.positions] = [sheet, positions];
    this.update();
  }

  act(name: Name): void {
    if (this.can(name))
      this.link.request("act", { name, positions: this.positions, revision: this.sheet?.frame.revision });
  }

  private get undo() {
    return this.link.get<{ steps: number; bytes: number }>("undo");
  }

  private can(name: Name): boolean {
    if (!this.sheet || this.link.get("gone") || this.link.get("growing")) return false;
    return name === "undo" ? this.undo.steps > 0 : name === "fork" || this.positions.length > 0;
  }

  private update(): void {
    for (const [name, each] of this.buttons) enable(each, this.can(name));
    this.keeping.hidden = !this.undo.steps;
    setText(
      this.kept,
      `Undo keeps at most ${size(this.undo.bytes)} on the ranks, for ${counted(this.undo.steps, "step")}. `,
    );
    this.summary.classList.toggle("exo-muted", !this.positions.length);
    setText(this.summary, this.describe());
  }

  private describe(): string {
    const { positions, sheet } = this;
    const [first, last] = [positions[0], positions.at(-1)];
    if (!sheet || first === undefined || last === undefined)
      return "Click a token to see what it attends to. Drag to select.";
    const text = positions
      .slice(0, 24)
      .map((position) => sheet.pieceAt(position))
      .join("");
    const place = first === last ? whole(first) : `${whole(first)}–${whole(last)}`;
    return `${counted(positions.length, "token")} at ${place}: ${quoted(text + (positions.length > 24 ? "…" : ""))}`;
  }
}
