/** What a heat map shows. */

import type { Token } from "./tokens";

export interface Cell {
  row: number;
  column: number;
}

/** Half-open. */
export type Run = [number, number];

export interface Grid {
  rows: number;
  columns: number;
  /** Row after row; see colours.ts. */
  levels: Uint8Array;
  /** Where cells share a pixel, it shows their greatest level and not their mean. */
  keepsPeaks: boolean;
  /** The narrowest and the widest that a column may be drawn, in pixels. */
  columnWidths: [number, number];
  /** "square" makes rows as high as columns are wide, and zooms both. */
  rowHeight: number | "square";
  rowLabel: (row: number) => string;
  /** Undefined in a gap. */
  token(column: number): Token | undefined;
  /** A heading, and further lines. */
  describe(cell: Cell): string[];
  cellText?(cell: Cell): string;
  /** Written across a row that has no cells. */
  rowNote?(row: number): string;
  bands?: { rows: Run; label: string; colour: string }[];
  gaps?: Run[];
}

export function runsOf(ascending: Iterable<number>): Run[] {
  const runs: Run[] = [];
  for (const value of ascending) {
    const last = runs.at(-1);
    if (last?.[1] === value) last[1]++;
    else runs.push([value, value + 1]);
  }
  return runs;
}
