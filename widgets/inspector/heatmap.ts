/** A grid that can be zoomed and panned. input.ts drives it. */

import { h } from "../shared/dom";
import { Axis, clamp } from "./axis";
import type { Cell, Grid, Run } from "./grid";
import { ABOVE, BAND, LABELS, paint } from "./paint";
import { Surface } from "./surface";
import { Tooltip } from "./tooltip";

const LARGEST_SQUARE = 560;
const NARROW = 480;

export class Heatmap {
  readonly element: HTMLElement;
  readonly surface: Surface;
  readonly across = new Axis();
  readonly down = new Axis();
  readonly tooltip = new Tooltip();
  /** Called after each drawing. */
  readonly onDraw: (() => void)[] = [];
  grid: Grid | undefined;
  cursor: Cell | undefined;
  left = 0;
  private selected: Run[] = [];
  private pointer: [number, number] | undefined;

  constructor(label: string, signal: AbortSignal) {
    this.surface = new Surface(label, signal, () => this.draw());
    const { element, spoken } = this.tooltip;
    this.element = h("div", { class: "exo-heatmap" }, this.surface.canvas, element, spoken);
  }

  show(grid: Grid): void {
    this.grid = grid;
    if (this.surface.width && grid.columns) this.layOut(grid); // for whoever reads the axes before the next frame
    if (this.cursor && (this.cursor.column >= grid.columns || this.cursor.row >= grid.rows)) this.hover();
    this.surface.redraw();
  }

  select(columns: Run[]): void {
    this.selected = columns;
    this.surface.redraw();
  }

  /** `point` is on the canvas. Without one, it keeps the cursor or the selection in place. */
  zoom(factor: number, point?: [number, number]): void {
    const { across, down } = this;
    const column = this.cursor?.column ?? this.selected[0]?.[0] ?? across.start + across.span / 2;
    const row = this.cursor?.row ?? down.start + down.span / 2;
    const [x, y] = point ? this.inside(point) : [across.pixelOf(column + 0.5), down.pixelOf(row + 0.5)];
    across.zoom(factor, clamp(x, 0, across.pixels));
    down.zoom(factor, clamp(y, 0, down.pixels));
    this.surface.redraw();
  }

  pan(x: number, y = 0): void {
    this.across.pan(x);
    this.down.pan(y);
    this.surface.redraw();
  }

  /** The nearest to a point on the canvas. */
  cellAt(point: [number, number]): Cell {
    const [x, y] = this.inside(point);
    return { row: this.down.cellAt(y), column: this.across.cellAt(x) };
  }

  /** Whether the point is over a column, or its labels. */
  covers([x]: [number, number]): boolean {
    const { across, left } = this;
    return x >= left && x - left < Math.min(across.pixels, across.pixelOf(across.count));
  }

  hover(point?: [number, number]): void {
    this.pointer = point && this.covers(point) ? point : undefined;
    this.cursor = undefined;
    this.surface.redraw();
  }

  /** From the keyboard. */
  moveTo({ row, column }: Cell): Cell {
    const { across, down } = this;
    const cell = { row: clamp(row, 0, down.count - 1), column: clamp(column, 0, across.count - 1) };
    [this.pointer, this.cursor] = [undefined, cell];
    across.reveal(cell.column);
    down.reveal(cell.row);
    this.tooltip.say(this.grid?.describe(cell) ?? []);
    this.surface.redraw();
    return cell;
  }

  private inside([x, y]: [number, number]): [number, number] {
    return [x - this.left, y - ABOVE];
  }

  private draw(): void {
    const { grid, across, down, surface, selected } = this;
    if (!grid?.columns) return;
    this.layOut(grid);
    if (this.pointer) this.cursor = this.cellAt(this.pointer);
    const { cursor, left } = this;
    const context = surface.context(ABOVE + down.pixels + (grid.cellText ? 24 : LABELS));
    paint({ context, theme: surface.theme(), grid, across, down, left, selected, cursor });
    if (cursor) {
      const middle = [
        left + across.pixelOf(cursor.column + 0.5),
        ABOVE + down.pixelOf(cursor.row + 0.5),
      ] as const;
      const [x, y] = this.pointer ?? middle;
      this.tooltip.show(grid.describe(cursor), x, y);
    } else this.tooltip.hide();
    for (const listener of this.onDraw) listener();
  }

  private layOut({ rows, columns, rowHeight, columnWidths, rowLabel }: Grid): void {
    const { width } = this.surface;
    if (rowHeight === "square") {
      this.left = width < NARROW ? 64 : 88;
      const room = Math.min(width - this.left, LARGEST_SQUARE);
      const cell = Math.min(columnWidths[1], room / columns);
      this.across.resize(columns, Math.min(room, columnWidths[1] * columns), columnWidths);
      this.down.resize(rows, Math.round(clamp(Math.max(cell, 16) * rows, 0, room)), columnWidths);
    } else {
      const longest = Math.max(...Array.from({ length: rows }, (_, row) => rowLabel(row).length));
      this.left = BAND + 12 + Math.ceil(6.6 * Math.max(3, longest));
      this.across.resize(columns, width - this.left, columnWidths);
      this.down.resize(rows, rows * rowHeight, [rowHeight, rowHeight]);
    }
  }
}
