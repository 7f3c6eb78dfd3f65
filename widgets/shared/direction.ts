/** Decides which way a block of text runs, as exo_jupyter/display/markup/direction.py does for saved output. */

import { fill, h } from "./dom";

export type Direction = "ltr" | "rtl";

// The ranges that Unicode sets aside for scripts that run from right to left.
export const RIGHT_TO_LEFT =
  /[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;

/** That of the first letter, as with dir="auto", but "rtl" also if most words are. Many begin with a name. */
export function directionOf(text: string, withoutLetters: Direction = "ltr"): Direction {
  if (!/\p{L}/u.test(text)) return withoutLetters;
  if (!RIGHT_TO_LEFT.test(text)) return "ltr";
  const words = Array.from(text.matchAll(/(\p{L})\S*/gu), ([, letter = ""]) => RIGHT_TO_LEFT.test(letter));
  return words[0] || 2 * words.filter(Boolean).length > words.length ? "rtl" : "ltr";
}

/** Plain text, in a block for each run of lines that go the same way. An unchanged one keeps its selection. */
export function setDirectedText(element: HTMLElement, text: string): void {
  if (element.textContent === text) return;
  const blocks: [Direction, string][] = [];
  for (const line of text.split(/(?<=\n)/)) {
    const last = blocks.at(-1);
    const direction = directionOf(line, last?.[0]);
    if (last?.[0] === direction) last[1] += line;
    else blocks.push([direction, line]);
  }
  fill(element, ...blocks.map(([dir, lines]) => h("div", { dir }, lines)));
}
