/** Every head of a trace as a thumbnail: layers across, heads down. */

import { h } from "../shared/dom";
import { clamp } from "./axis";
import { bufferOf } from "./buffers";
import { PIXELS } from "./colours";
import type { Cell } from "./grid";
import { moved } from "./input";
import { ABOVE } from "./paint";
import { imageOf, Surface } from "./surface";
import type { Spelt } from "./tokens";
import { Tooltip } from "./tooltip";

export interface Overview extends Spelt {
  positions: number[];
  layers: number[];
  heads: number[];
  shape: [number, number, number, number];
  levels: DataView;
  problem?: string;
}

const LEFT = 36;
const TALLEST = 440;

export class Heads {
  readonly element: HTMLElement;
  private readonly surface: Surface;
  private readonly tooltip = new Tooltip();
  private readonly atlas: OffscreenCanvas;
  private shown: Cell = { row: 0, column: 0 };
  private awaited: Cell | undefined;
  private step = 1;

  constructor(
    private readonly overview: Overview,
    signal: AbortSignal,
    private readonly choose: (layer: number, head: number) => Promise<unknown>,
  ) {
    this.surface = new Surface("Attention of every head; arrow keys choose one", signal, () => this.draw());
    this.atlas = atlasOf(overview);
    const { canvas } = this.surface;
    this.element = h(
      "div",
      { class: "exo-heatmap exo-heads" },
      canvas,
      this.tooltip.element,
      this.tooltip.spoken,
    );
    this.element.style.flexBasis = `${LEFT + 32 * overview.layers.length}px`;
    canvas.addEventListener("click", (event) => this.go(this.cellAt(event)));
    canvas.addEventListener("pointerleave", () => this.tooltip.hide());
    canvas.addEventListener("pointermove", (event) => {
      const cell = this.cellAt(event);
      if (cell) this.tooltip.show(this.describe(cell), ...this.surface.point(event));
      else this.tooltip.hide();
    });
    canvas.addEventListener("keydown", (event) => {
      const cell = moved(this.awaited ?? this.shown, event.key, 4);
      if (cell) event.preventDefault();
      this.go(cell);
    });
  }

  /** The head that is shown in detail. */
  mark(layer: number, head: number): void {
    this.shown = { row: head, column: this.overview.layers.indexOf(layer) };
    this.tooltip.say(this.describe(this.shown));
    this.surface.redraw();
  }

  private go(cell: Cell | undefined): void {
    if (!cell) return;
    const { layers, heads } = this.overview;
    const column = clamp(cell.column, 0, layers.length - 1);
    const chosen = (this.awaited = { row: clamp(cell.row, 0, heads[column]! - 1), column });
    this.surface.redraw();
    void this.choose(layers[column]!, chosen.row).then(() => {
      if (this.awaited === chosen) this.awaited = undefined;
      this.surface.redraw();
    });
  }

  private describe({ row, column }: Cell): string[] {
    return [`Layer ${this.overview.layers[column]}, head ${row}`];
  }

  private cellAt(event: MouseEvent): Cell | undefined {
    const [x, y] = this.surface.point(event);
    const [row, column] = [Math.floor((y - ABOVE) / this.step), Math.floor((x - LEFT) / this.step)];
    return row >= 0 && row < (this.overview.heads[column] ?? 0) ? { row, column } : undefined;
  }

  private draw(): void {
    const { layers, heads, shape } = this.overview;
    const [, most, down, across] = shape;
    const step = (this.step = clamp(
      Math.floor(Math.min((this.surface.width - LEFT - 2) / layers.length, TALLEST / most)),
      3,
      72,
    ));
    const [context, theme] = [this.surface.context(ABOVE + most * step + 2), this.surface.theme()];
    const side = step - (step > 12 ? 2 : 1);
    context.translate(LEFT, ABOVE);
    context.imageSmoothingEnabled = side * devicePixelRatio < across;
    Object.assign(context, { font: theme.font, fillStyle: theme.muted, textAlign: "center" });
    layers.forEach((layer, column) => {
      if (column % Math.ceil(18 / step) === 0)
        context.fillText(`${layer}`, column * step + side / 2, -ABOVE / 2);
      for (let row = 0; row < heads[column]!; row++)
        context.drawImage(
          this.atlas,
          column * across,
          row * down,
          across,
          down,
          column * step,
          row * step,
          side,
          side,
        );
    });
    context.textAlign = "right";
    context.fillText("layer", -6, -ABOVE / 2);
    for (let row = 0; row < most; row += Math.ceil(12 / step))
      context.fillText(`H${row}`, -6, row * step + side / 2);
    Object.assign(context, { strokeStyle: theme.text, lineWidth: 2 });
    const frame = ({ row, column }: Cell) =>
      context.strokeRect(column * step - 1, row * step - 1, side + 2, side + 2);
    frame(this.shown);
    context.setLineDash([3, 3]);
    if (this.awaited) frame(this.awaited);
    context.setLineDash([]);
  }
}

function atlasOf({ shape, levels }: Overview): OffscreenCanvas {
  const [layers, heads, down, across] = shape;
  const pixels = new Uint32Array(layers * heads * down * across);
  new Uint8Array(bufferOf(levels)).forEach((level, index) => {
    const [x, line] = [index % across, Math.floor(index / across)];
    const [y, layer] = [line % (heads * down), Math.floor(line / (heads * down))];
    pixels[(y * layers + layer) * across + x] = PIXELS[level]!;
  });
  return imageOf(pixels, layers * across);
}
