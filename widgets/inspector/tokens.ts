/** The text of a sequence of tokens, some of which may share a character. Pure. See spelling.py. */

import { quoted } from "./words";

export interface Spelt {
  /** Each token's own label, with the bytes that are no whole character spelt out. */
  pieces: string[];
  /** Start, stop and text of each run of several tokens that share a character. */
  clusters: [number, number, string][];
}

export interface Token {
  position: number;
  piece: string;
  /** Of its cluster, in which it is number `part` of `parts`, from 0. For most tokens, the piece. */
  text: string;
  part: number;
  parts: number;
}

/** `positions` are those of the tokens, where they are not simply their indices. */
export function tokensOf({ pieces, clusters }: Spelt, positions?: ArrayLike<number>): Token[] {
  const tokens = pieces.map((piece, index) => {
    return { position: positions?.[index] ?? index, piece, text: piece, part: 0, parts: 1 };
  });
  for (const [start, stop, text] of clusters)
    for (let index = start; index < stop; index++)
      Object.assign(tokens[index]!, { text, part: index - start, parts: stop - start });
  return tokens;
}

/** As in: “\xb1” (3 of 3 in “東”). */
export function named({ piece, text, part, parts }: Token): string {
  return parts > 1 ? `${quoted(piece)} (${part + 1} of ${parts} in ${quoted(text)})` : quoted(piece);
}

/** The text of ascending tokens. A cluster reads as such only if all of it is there. */
export function textOf(tokens: Token[]): string {
  let text = "";
  for (let index = 0; index < tokens.length;) {
    const { position, piece, text: shared, part, parts } = tokens[index]!;
    const isWhole = part === 0 && tokens[index + parts - 1]?.position === position + parts - 1;
    text += isWhole ? shared : piece;
    index += isWhole ? parts : 1;
  }
  return text;
}
