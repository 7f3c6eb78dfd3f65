/** Draws a heat map. The origin is the top left corner of its cells. */

import type { Axis } from "./axis";
import { inkOn, PIXELS } from "./colours";
import type { Cell, Grid, Run } from "./grid";
import { imageOf, type Theme } from "./surface";
import { isolated, label, whole } from "./words";

export const ABOVE = 20;
export const BAND = 24;
export const LABELS = 64;
const LINE = 14;
const GRAPHEMES = new Intl.Segmenter();
const SLANT = -Math.PI / 3.4;

export interface Scene {
  context: CanvasRenderingContext2D;
  theme: Theme;
  grid: Grid;
  across: Axis;
  down: Axis;
  left: number;
  selected: Run[];
  cursor: Cell | undefined;
}

export function paint(scene: Scene): void {
  const { context, across, down } = scene;
  context.translate(scene.left, ABOVE);
  context.save();
  context.beginPath();
  context.rect(0, 0, Math.min(across.pixels, across.pixelOf(across.count)), down.pixels);
  context.clip();
  for (const part of [cells, seams, texts, gaps, marks]) part(scene);
  context.restore();
  for (const part of [rowLabels, bands, numbers, tokens]) part(scene);
}

/** Each row is pooled to the screen's pixels, so the work is bounded by the cells in view. */
function cells({ context, theme, grid, across, down }: Scene): void {
  const width = Math.ceil(across.pixels * devicePixelRatio);
  const edges = Int32Array.from({ length: width + 1 }, (_, x) => across.start + (x * across.span) / width);
  const share = Math.ceil(1 / (down.cell * devicePixelRatio)); // rows to a line of the image
  const lines = Math.ceil((down.stop - down.first) / share);
  const pixels = new Uint32Array(width * lines);
  for (let line = 0; line < lines; line++) {
    const top = down.first + line * share;
    const bottom = Math.min(top + share, grid.rows);
    for (let x = 0; x < width && edges[x]! < grid.columns; x++) {
      const stop = Math.min(grid.columns, Math.max(edges[x]! + 1, edges[x + 1]!));
      pixels[line * width + x] = PIXELS[pooled(grid, top, bottom, edges[x]!, stop)]!;
    }
  }
  context.fillStyle = theme.well;
  context.fillRect(0, 0, across.pixels, down.pixels);
  context.drawImage(
    imageOf(pixels, width),
    0,
    down.pixelOf(down.first),
    across.pixels,
    lines * share * down.cell,
  );
}

function pooled(
  { levels, columns, keepsPeaks }: Grid,
  top: number,
  bottom: number,
  start: number,
  stop: number,
) {
  let peak = 0;
  let sum = 0;
  let count = 0;
  for (let row = top; row < bottom; row++) {
    for (let column = start; column < stop; column++) {
      const level = levels[row * columns + column]!;
      if (level > peak) peak = level;
      if (level) count++;
      sum += level;
    }
  }
  return keepsPeaks || !count ? peak : Math.round(sum / count);
}

function seams({ context, theme, grid, across, down }: Scene): void {
  context.fillStyle = theme.surface;
  if (Math.min(across.cell, down.cell) >= 9) {
    context.globalAlpha = 0.22;
    for (let x = across.first + 1; x < across.stop; x++)
      context.fillRect(across.pixelOf(x), 0, 0.5, down.pixels);
    for (let y = down.first + 1; y < down.stop; y++) context.fillRect(0, down.pixelOf(y), across.pixels, 0.5);
    context.globalAlpha = 1;
  }
  for (const { rows } of grid.bands?.slice(1) ?? [])
    context.fillRect(0, down.pixelOf(rows[0]) - 1, across.pixels, 2);
}

function texts({ context, theme, grid, across, down }: Scene): void {
  if (down.cell < 11) return;
  for (let row = down.first; row < down.stop; row++) {
    const y = down.pixelOf(row + 0.5) + 0.5;
    Object.assign(context, { font: theme.font, fillStyle: theme.muted, textAlign: "left" });
    context.fillText(grid.rowNote?.(row) ?? "", 6, y);
    Object.assign(context, { font: theme.mono, textAlign: "center" });
    for (let column = across.first; grid.cellText && column < across.stop; column++) {
      context.fillStyle = inkOn(grid.levels[row * grid.columns + column]!);
      context.fillText(
        fitted(context, grid.cellText({ row, column }), across.cell - 4),
        across.pixelOf(column + 0.5),
        y,
      );
    }
  }
}

function gaps({ context, theme, grid, across, down }: Scene): void {
  const shown = (grid.gaps ?? []).filter(([start, stop]) => stop > across.first && start < across.stop);
  if (!shown.length) return;
  context.save();
  context.beginPath();
  for (const [start, stop] of shown) {
    const width = (stop - start) * across.cell;
    if (width >= 1) context.rect(across.pixelOf(start), 0, width, down.pixels);
  }
  context.clip();
  context.beginPath();
  for (let x = 0; x < across.pixels + down.pixels; x += 7) {
    context.moveTo(x, 0);
    context.lineTo(x - down.pixels, down.pixels);
  }
  context.strokeStyle = theme.outline;
  context.stroke();
  context.restore();
}

/** White on black shows against every colour of the scale. */
function marks({ context, across, down, selected, cursor }: Scene): void {
  context.beginPath();
  for (const [start, stop] of selected)
    context.rect(across.pixelOf(start), 1, Math.max(1, (stop - start) * across.cell), down.pixels - 2);
  context.fillStyle = "rgb(255 255 255 / 20%)";
  context.fill();
  if (cursor) context.rect(across.pixelOf(cursor.column), down.pixelOf(cursor.row), across.cell, down.cell);
  for (const [strokeStyle, lineWidth] of [
    ["rgb(0 0 0 / 60%)", 3],
    ["#fff", 1.5],
  ]) {
    Object.assign(context, { strokeStyle, lineWidth });
    context.stroke();
  }
}

function rowLabels({ context, theme, grid, down, left, cursor }: Scene): void {
  Object.assign(context, { font: theme.font, fillStyle: theme.muted, textAlign: "right" });
  context.fillText("position", -10, -ABOVE / 2);
  if (grid.rowHeight === "square") context.font = theme.mono;
  const room = left - 8 - (grid.bands ? BAND : 0);
  for (const row of everySo(down, 11)) {
    context.fillStyle = row === cursor?.row ? theme.text : theme.muted;
    context.fillText(fitted(context, grid.rowLabel(row), room), -6, down.pixelOf(row + 0.5) + 0.5);
  }
}

function bands({ context, theme, grid, down, left }: Scene): void {
  for (const band of grid.bands ?? []) {
    const [top, height] = [down.pixelOf(band.rows[0]) + 1, (band.rows[1] - band.rows[0]) * down.cell - 2];
    context.save();
    context.fillStyle = band.colour;
    context.fillRect(BAND - left - 3, top, 3, height);
    context.globalAlpha = 0.16;
    context.fillRect(-left, top, BAND, height);
    Object.assign(context, { globalAlpha: 1, font: theme.font, fillStyle: theme.text, textAlign: "center" });
    context.translate(BAND / 2 - left - 1, top + height / 2);
    context.rotate(-Math.PI / 2);
    context.fillText(fitted(context, band.label, height - 4), 0, 0);
    context.restore();
  }
}

function numbers({ context, theme, grid, across, selected }: Scene): void {
  context.fillStyle = theme.brand;
  for (const run of selected) {
    const [start, stop] = [
      Math.max(0, across.pixelOf(run[0])),
      Math.min(across.pixels, across.pixelOf(run[1])),
    ];
    if (stop > start) context.fillRect(start, -3, Math.max(2, stop - start), 3);
  }
  Object.assign(context, { font: theme.font, fillStyle: theme.muted, textAlign: "center" });
  for (const column of everySo(across, 22 + 6 * `${across.count}`.length)) {
    const [token, x] = [grid.token(column), across.pixelOf(column + 0.5)];
    if (token && x < across.pixels - 12) context.fillText(whole(token.position), x, -ABOVE / 2);
  }
}

/** Tokens that share a character have one label, under a bracket that spans those of them in view. */
function tokens({ context, theme, grid, across, down, selected, cursor }: Scene): void {
  const isFlat = "cellText" in grid;
  Object.assign(context, { font: theme.mono, textAlign: isFlat ? "center" : "right" });
  let free = -Infinity; // the first pixel at which another label fits
  for (const column of everySo(across, LINE)) {
    const token = grid.token(column);
    if (!token) continue;
    const [start, stop] = clusterAt(grid, column);
    const [from, to] = [Math.max(0, across.pixelOf(start)), Math.min(across.pixels, across.pixelOf(stop))];
    const middle = token.parts > 1 ? (from + to) / 2 : across.pixelOf(column + 0.5);
    if (middle < free) continue;
    free = middle + LINE - 1;
    const isMarked = [...selected, [cursor?.column ?? -1, (cursor?.column ?? -1) + 1] as Run].some(
      (run) => run[0] < stop && start < run[1],
    );
    context.save();
    context.fillStyle = isMarked ? theme.brand : across.cell < LINE ? theme.muted : theme.text;
    if (token.parts > 1 && to - from > 6) {
      context.fillRect(from + 2, down.pixels + 3, to - from - 4, 1);
      for (const x of [from + 2, to - 3]) context.fillRect(x, down.pixels + 1, 1, 2);
    }
    context.translate(middle, down.pixels + (isFlat ? 13 : token.parts > 1 ? 9 : 6));
    context.rotate(isFlat ? 0 : SLANT);
    const room = isFlat ? (stop - start) * across.cell - 4 : LABELS + 4;
    context.fillText(fitted(context, label(token.text.trim() || token.text), room), 0, 0);
    context.restore();
  }
}

/** The columns around this one that are of its cluster. A lens may have only some of its tokens. */
function clusterAt(grid: Grid, column: number): Run {
  const { position, part } = grid.token(column)!;
  const belongs = (other: number) => {
    const token = other >= 0 && other < grid.columns ? grid.token(other) : undefined;
    return token && token.position - token.part === position - part;
  };
  let [start, stop] = [column, column + 1];
  while (belongs(start - 1)) start--;
  while (belongs(stop)) stop++;
  return [start, stop];
}

/** Round cells that are at least `pixels` apart. They stay the same while the map is panned. */
function* everySo(axis: Axis, pixels: number): Generator<number> {
  const least = Math.max(1, pixels / axis.cell);
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = decade * ([1, 2, 5].find((factor) => factor * decade >= least) ?? 10);
  for (let cell = Math.ceil((axis.start - 0.5) / step) * step; cell < axis.stop; cell += step)
    if (axis.pixelOf(cell + 0.5) <= axis.pixels) yield Math.abs(cell);
}

function fitted(context: CanvasRenderingContext2D, text: string, pixels: number): string {
  const { width } = context.measureText(text);
  if (width <= pixels) return isolated(text);
  const letters = Array.from(GRAPHEMES.segment(text), ({ segment }) => segment);
  const kept = Math.max(0, Math.floor((letters.length * pixels) / width) - 1);
  return isolated(`${letters.slice(0, kept).join("")}…`);
}
