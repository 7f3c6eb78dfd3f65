/** Finds formulas in Markdown by the rules of exo_jupyter/display/markup/maths.py. */

import type { StateBlock, StateInline } from "markdown-it";

const BODY = "([^`]{1,2000}?)"; // inline code wins over a formula that would hold it
const DISPLAYED = new RegExp(String.raw`\$\$${BODY}\$\$|\\\[${BODY}\\\]`, "y");
// Pandoc's rule, which leaves "$5 and $10" alone: no space inside the dollars, and no digit after them.
const INLINE = new RegExp(String.raw`\\\(${BODY}\\\)|\$(?!\s)([^$\x60\n]{1,2000})(?<![\s\\])\$(?!\d)`, "y");
const CLOSERS: Record<string, string> = { $$: "$$", "\\[": "\\]" };

export function inlineRule(state: StateInline, silent: boolean): boolean {
  if (!"$\\".includes(state.src.charAt(state.pos))) return false;
  DISPLAYED.lastIndex = INLINE.lastIndex = state.pos;
  const displayed = DISPLAYED.exec(state.src);
  const found = displayed ?? INLINE.exec(state.src);
  if (!found || state.pos + found[0].length > state.posMax) return false;
  if (!silent) {
    const formula = { content: found[1] ?? found[2], markup: found[0], info: displayed ? "display" : "" };
    Object.assign(state.push("formula", "", 0), formula);
  }
  state.pos += found[0].length;
  return true;
}

/** A formula on lines of its own, where a leading `-` or a lone `=` would otherwise be Markdown. */
export function blockRule(state: StateBlock, start: number, end: number, silent: boolean): boolean {
  const line = (at: number) => state.getLines(at, at + 1, state.blkIndent, false).trim();
  const closer = Object.hasOwn(CLOSERS, line(start)) && CLOSERS[line(start)];
  if (!closer) return false;
  let last = start + 1;
  while (last < end && line(last) && line(last) !== closer) last++;
  if (last === end || line(last) !== closer) return false;
  if (!silent) {
    const lines = (from: number, to: number) => state.getLines(from, to, state.blkIndent, false);
    const formula = { content: lines(start + 1, last), markup: lines(start, last + 1), info: "display" };
    Object.assign(state.push("formula", "", 0), formula, { map: [start, last + 1] });
    state.line = last + 1;
  }
  return true;
}
