/** A cache's frame, laid out in columns: one for each token, and some for each run of evicted ones. Pure. */

import { rankColour } from "../shared/format";
import { clamp } from "./axis";
import { bufferOf } from "./buffers";
import { leveller, type Limits, linear } from "./colours";
import { type Cell, type Grid, type Run } from "./grid";
import { named, type Spelt, type Token, tokensOf } from "./tokens";
import { amount, whole } from "./words";

export type Metric = "keys" | "values" | "attention";
export type Scale = "layer" | "log" | "linear";

export interface Focus {
  metric: Metric;
  head: number | null;
  query: number | null;
}

export interface Frame extends Spelt {
  /** Names the cache and what it holds, for an action. */
  version: string;
  layers: Layer[];
  model: string;
  ranks: { rank: number; host: string; start: number; stop: number; bytes: number }[];
  bands: { start: number; stop: number; first_rank: number; ranks: string; hosts: string }[];
  focus: Focus;
  title: string;
  heads: number;
  problem: string;
  per_head: string;
  note: string;
  length: number;
  positions: DataView;
  values: DataView;
  /** Like `values`: how many of the heads in focus have lost that row. Empty if all hold the same rows. */
  lacking: DataView;
  limits: Record<Scale, Limits[]>;
}

export interface Layer {
  holds: string;
  rows: "keys" | "latent" | "none";
  window: number | null;
  heads: number;
  kv_heads: number;
}

const EVICTED = -1;
const SHORT_GAP = 2; // columns

export class Sheet {
  readonly positions: Int32Array;
  readonly held: Token[];
  /** By column: the index of its token, or EVICTED. */
  readonly tokens: number[] = [];
  readonly gaps: { columns: Run; positions: Run }[] = [];
  private readonly values: Float32Array;
  private readonly lacking: Uint16Array;

  constructor(readonly frame: Frame) {
    this.positions = new Int32Array(bufferOf(frame.positions));
    this.held = tokensOf(frame, this.positions);
    this.values = new Float32Array(bufferOf(frame.values));
    this.lacking = new Uint16Array(bufferOf(frame.lacking));
    // Gaps keep their width, so that nothing moves on eviction, unless they would crowd out what is left.
    const widest = frame.length > 4 * this.positions.length ? SHORT_GAP : Infinity;
    let next = 0;
    [...this.positions, frame.length].forEach((position, index) => {
      const [start, width] = [this.tokens.length, Math.min(widest, position - next)];
      if (width) this.gaps.push({ columns: [start, start + width], positions: [next, position] });
      for (let column = 0; column < width; column++) this.tokens.push(EVICTED);
      if (index < this.positions.length) this.tokens.push(index);
      next = position + 1;
    });
  }

  get showsAttention(): boolean {
    return this.frame.focus.metric === "attention" || this.frame.focus.query !== null;
  }

  token(column: number): Token | undefined {
    return this.held[this.tokens[column] ?? EVICTED];
  }

  tokenAt(position: number): Token | undefined {
    return this.held[this.positions.indexOf(position)];
  }

  gapAt(column: number): Run | undefined {
    return this.gaps.find(({ columns }) => columns[0] <= column && column < columns[1])?.positions;
  }

  grid(scale: Scale): Grid {
    const { frame, tokens } = this;
    const { layers } = frame;
    const levels = new Uint8Array(layers.length * tokens.length);
    frame.limits[scale].forEach((limits, row) => {
      const level = leveller(limits, scale === "log" ? Math.log : linear);
      for (let column = 0; column < tokens.length; column++)
        levels[row * tokens.length + column] = level(this.value(row, column));
    });
    return {
      rows: layers.length,
      columns: tokens.length,
      levels,
      keepsPeaks: this.showsAttention,
      columnWidths: [0, 48],
      rowHeight: clamp(Math.floor(360 / layers.length), layers.some(kindOf) ? 12 : 5, 24),
      rowLabel: (row) => `${kindOf(layers[row]!)} L${row}`.trim(),
      rowNote: (row) => (layers[row]!.rows === "none" ? `Holds ${layers[row]!.holds}` : ""),
      token: (column) => this.token(column),
      describe: (cell) => this.describe(cell),
      gaps: this.gaps.map((gap) => gap.columns),
      bands: frame.bands.map(({ start, stop, first_rank, ranks, hosts }) => ({
        rows: [start, stop],
        label: `${ranks} · ${hosts}`,
        colour: rankColour(first_rank),
      })),
    };
  }

  private value(row: number, column: number): number {
    const index = this.tokens[column]!;
    return index === EVICTED ? NaN : this.values[row * this.positions.length + index]!;
  }

  private describe({ row, column }: Cell): string[] {
    const [token, layer] = [this.token(column), this.frame.layers[row]!];
    if (!token) {
      const [start, stop] = this.gapAt(column)!;
      return [
        "Evicted",
        stop - start > 1 ? `Positions ${whole(start)}–${whole(stop - 1)}` : `Position ${whole(start)}`,
      ];
    }
    const band = this.frame.bands.find(({ start, stop }) => start <= row && row < stop);
    const value = this.value(row, column);
    const lacking = this.lacking[row * this.positions.length + this.tokens[column]!] ?? 0;
    const heads = this.frame.focus.head !== null ? 1 : this.showsAttention ? layer.heads : layer.kv_heads;
    const isEvicted = lacking > 0 && lacking === heads;
    const isPartial =
      Boolean(this.frame.per_head) && heads > 1 && layer.rows !== "none" && !Number.isNaN(value);
    const title = this.showsAttention || layer.rows !== "latent" ? this.frame.title : "Norm of the latent";
    return [
      `${named(token)} at position ${whole(token.position)}`,
      Number.isNaN(value) ? this.whyAbsent(layer, token.position, isEvicted) : `${title}: ${amount(value)}`,
      ...(isPartial ? [`Held by ${heads - lacking} of this layer's ${heads} heads`] : []),
      `Layer ${row}${band ? `, on ${band.ranks} (${band.hosts})` : ""}`,
      ...(kindOf(layer) ? [`It holds ${layer.holds}`] : []),
    ];
  }

  private whyAbsent({ rows, window }: Layer, position: number, isEvicted: boolean): string {
    if (rows === "none") return "This layer keeps nothing for each token";
    if (position > (this.frame.focus.query ?? Infinity)) return "Later than the token that attends";
    if (window && position < this.frame.length - window) return "Outside the window";
    if (isEvicted) return `Evicted from this ${this.frame.focus.head === null ? "layer" : "head"}`;
    return "This layer has no such value";
  }
}

function kindOf({ rows, window, holds }: Layer): string {
  if (rows === "none") return holds.includes("recurrent") ? "recurrent" : "no rows";
  return rows === "latent" ? "latent" : window ? "window" : "";
}
