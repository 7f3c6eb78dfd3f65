/** The selected tokens. They are kept by position, which outlasts any change to the cache. */

import { type Run, runsOf } from "./grid";
import type { Manner, Selector } from "./input";
import type { Sheet } from "./sheet";
import type { Token } from "./tokens";

export class Selection implements Selector {
  private chosen = new Set<number>();
  private anchor: number | undefined; // a column
  private sheet: Sheet | undefined;

  /** `attend` is given the position of a token that was picked alone, or null once there is none. */
  constructor(
    private readonly changed: () => void,
    private readonly attend: (position: number | null) => void,
  ) {}

  get tokens(): Token[] {
    return (this.chosen.size && this.sheet?.held.filter(({ position }) => this.chosen.has(position))) || [];
  }

  get columns(): Run[] {
    const { sheet, chosen } = this;
    if (!sheet || !chosen.size) return [];
    return runsOf(
      [...sheet.tokens.keys()].filter((column) => chosen.has(sheet.token(column)?.position ?? -1)),
    );
  }

  /** Forgets the tokens that have gone, also where others have taken their positions. */
  follow(sheet: Sheet): void {
    const pieces = new Map(this.tokens.map(({ position, piece }) => [position, piece]));
    const kept = sheet.held.filter(({ position, piece }) => pieces.get(position) === piece);
    [this.sheet, this.chosen] = [sheet, new Set(kept.map(({ position }) => position))];
    if (!this.chosen.size) this.anchor = undefined;
    this.changed();
  }

  pick(column: number, manner: Manner): void {
    const position = this.sheet?.token(column)?.position;
    if (position === undefined) return;
    if (manner === "only" && this.chosen.size === 1 && this.chosen.has(position)) return this.clear();
    if (manner === "add" && this.chosen.delete(position)) return this.changed();
    this.sweep(column, column, manner);
    if (manner === "only") this.attend(position);
  }

  sweep(from: number, to: number, manner: Manner): void {
    const anchor = (this.anchor = manner === "extend" ? (this.anchor ?? from) : from);
    if (manner !== "add") this.chosen.clear();
    for (let column = Math.min(anchor, to); column <= Math.max(anchor, to); column++) {
      const token = this.sheet?.token(column);
      if (token) this.chosen.add(token.position);
    }
    this.changed();
  }

  clear(): void {
    this.chosen.clear();
    this.anchor = undefined;
    this.changed();
    this.attend(null);
  }
}
