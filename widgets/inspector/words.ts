/** Tokens and numbers, as the inspector writes them. */

import { type Direction, directionOf as directionOfWords, RIGHT_TO_LEFT } from "../shared/direction";
import { bytes } from "../shared/format";

// Controls, and the characters that reorder what follows them.
const UNPRINTABLE = /[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const STRAY_BYTES = /(?:\\x[\da-f]{2})+/g;
const [BEGIN, END] = [{ ltr: "\u2066", rtl: "\u2067" }, "\u2069"]; // of an isolate
const MARKUP = /<[^<>\s]*>|\[\/?\w+\]|\\x[\da-f]{2}/gu;

export function visible(piece: string): string {
  const spelt = (found: string) => `\\u{${found.charCodeAt(0).toString(16)}}`;
  return piece.replaceAll("\n", "↵").replaceAll("\t", "→").replace(UNPRINTABLE, spelt);
}

/** For a token on its own, where a space would not show. */
export function label(piece: string): string {
  return visible(piece).replace(/^ +| +$/g, (spaces) => "·".repeat(spaces.length)) || "∅";
}

export function quoted(text: string): string {
  return `“${isolated(visible(text))}”`;
}

/** It leaves aside markers such as `<s>` and stray bytes, which are no part of the language. */
export function directionOf(text: string): Direction {
  return directionOfWords(text.replace(MARKUP, " "));
}

/** For text among our own words, or on a canvas: it takes its own direction, and does not reorder those. */
export function isolated(text: string): string {
  if (!RIGHT_TO_LEFT.test(text) || text.includes(END)) return text;
  const kept = text.replace(STRAY_BYTES, (stray) => BEGIN.ltr + stray + END);
  return BEGIN[directionOf(text)] + kept + END;
}

export function whole(value: number): string {
  return value.toLocaleString("en-US");
}

/** Finer than elsewhere, since a few tokens make a small difference. */
export function size(count: number): string {
  return count >= 999_500 && count < 99_950_000 ? `${(count / 1e6).toFixed(1)} MB` : bytes(count);
}

export function amount(value: number): string {
  if (value && Math.abs(value) < 0.001) return value.toExponential(1);
  return value >= 1000 ? whole(Math.round(value)) : `${Number(value.toPrecision(3))}`;
}

export function percent(share: number): string {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}
