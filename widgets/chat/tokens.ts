/** An answer as its tokens, each tinted by how unlikely it was. Those that share a character are one element. */

import { h } from "../shared/dom";
import { directionOf } from "../shared/direction";
import type { Cluster, Probability } from "./state";

const DECISIVE = 400; // characters of a line, after which its direction is no longer worked out again

export function percent(probability: Probability): string {
  if (probability === null) return "NaN";
  if (probability > 0.9995) return "100%";
  return probability < 0.0001
    ? "<0.01%"
    : `${Number((probability * 100).toPrecision(probability < 0.1 ? 2 : 3))}%`;
}

/** With its white space made visible. */
export function spelt(piece: string): string {
  return piece.replace(/ /g, "·").replace(/\n/g, "↵").replace(/\t/g, "→") || "∅";
}

/** One stop for Tab. The arrow keys move among the tokens, and Enter opens one. */
export class Tokens {
  readonly element = h("div", {
    class: "exo-tokens",
    role: "toolbar",
    "aria-label": "Tokens",
    onclick: (event) => this.#open(event.target),
    onkeydown: (event) => this.#key(event),
  });
  #spans: HTMLElement[] = [];
  #shown: Cluster[] = [];
  #current = 0;

  constructor(private readonly open: (position: number, token: HTMLElement) => void) {}

  update(clusters: Cluster[]): void {
    const shown = this.#shown;
    if (clusters === shown) return;
    let same = 0;
    while (same < clusters.length && isSame(clusters[same], shown[same])) same++;
    for (const span of this.#spans.splice(same)) span.remove();
    while (this.element.lastElementChild?.childElementCount === 0) this.element.lastElementChild.remove();
    const lines = new Set(clusters.slice(same).map((each, at) => this.#add(each, clusters[same + at - 1])));
    for (const line of lines) {
      const before = (line.previousElementSibling as HTMLElement | null)?.dir === "rtl" ? "rtl" : "ltr";
      line.dir = directionOf(line.textContent.slice(0, DECISIVE), before);
    }
    this.#shown = clusters;
    this.#choose(Math.min(this.#current, clusters.length - 1));
  }

  /** Returns its line. Each is a block, which has its own direction and is laid out alone. */
  #add([text, ...probabilities]: Cluster, previous: Cluster | undefined): HTMLElement {
    let line = this.element.lastElementChild as HTMLElement | null;
    if (!line || previous?.[0].endsWith("\n")) line = this.element.appendChild(h("div"));
    const isShared = probabilities.length > 1;
    const title = `${spelt(text)} ${probabilities.map(percent).join(" × ")}`;
    const attributes = {
      class: isShared && "exo-shared",
      role: "button",
      tabindex: -1,
      title: isShared ? `${title} (${probabilities.length} tokens)` : title,
      "aria-label": title,
      "aria-haspopup": "dialog",
    };
    const span = h("span", attributes, text.replace(/\n/g, "↵\n") || "∅");
    const joint = probabilities.reduce<number>((product, each) => product * (each ?? 0), 1);
    span.style.setProperty("--exo-doubt", (1 - Math.sqrt(joint)).toFixed(2));
    this.#spans.push(line.appendChild(span));
    return line;
  }

  #choose(index: number): HTMLElement | undefined {
    this.#spans[this.#current]?.setAttribute("tabindex", "-1");
    this.#current = Math.max(0, Math.min(index, this.#spans.length - 1));
    const span = this.#spans[this.#current];
    span?.setAttribute("tabindex", "0");
    return span;
  }

  #open(target: EventTarget | null): void {
    const index = this.#spans.indexOf(target as HTMLElement);
    const span = index >= 0 && this.#choose(index);
    const position = this.#shown.slice(0, index).reduce((sum, each) => sum + each.length - 1, 0);
    if (span) this.open(position, span);
  }

  #key(event: KeyboardEvent): void {
    const right = this.#spans[this.#current]?.parentElement?.dir === "rtl" ? -1 : 1;
    const moves: Record<string, number> = {
      ArrowLeft: -right,
      ArrowRight: right,
      Home: -Infinity,
      End: Infinity,
    };
    const move = moves[event.key];
    if (move) this.#choose(this.#current + move)?.focus();
    else if (event.key === "Enter" || event.key === " ") this.#open(event.target);
    else return;
    event.preventDefault();
  }
}

function isSame(one: Cluster | undefined, other: Cluster | undefined): boolean {
  return (
    one === other || (one?.length === other?.length && Boolean(one?.every((it, at) => it === other?.[at])))
  );
}
