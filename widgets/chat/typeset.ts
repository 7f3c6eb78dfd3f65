/** Typesets formulas. It is loaded when the first one is shown. */

import katex from "katex";
import "katex/dist/katex.css";

/** Without `trust`, KaTeX makes no link, image, style or class of the formula's choosing. */
export function typeset(formula: string, displayMode: boolean): string | null {
  if (/\\(href|url|includegraphics|html)/.test(formula)) return null; // it would hide their arguments
  try {
    return katex.renderToString(formula, { displayMode, trust: false, strict: "ignore", maxSize: 20 });
  } catch {
    return null;
  }
}
