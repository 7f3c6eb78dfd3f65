/** The tokens in view, as running text. Each is tinted by the mean of its column. */

import { fill, h } from "../shared/dom";
import { clamp } from "./axis";
import type { Grid, Run } from "./grid";
import type { Heatmap } from "./heatmap";
import { drag, mannerOf, type Selector } from "./input";
import type { Sheet } from "./sheet";
import { directionOf, visible, whole } from "./words";

const MOST_AT_EACH_END = 150;
const DELAY_MS = 80; // text is slower to lay out than the map is to draw

/**
 * Tokens that share a character are one element, since a browser shapes only whole characters. Each of them
 * has a slice of its width, to be tinted and clicked.
 */
interface Cluster {
  column: number;
  tints: string[];
}

export class Passage {
  readonly element = h("div", { class: "exo-passage", role: "group", "aria-label": "Text in view" });
  private clusters = new Map<HTMLElement, Cluster>();
  private sheet: Sheet | undefined;
  private selected: Run[] = [];
  private written: unknown[] = [];
  private timer = 0;

  constructor(
    private readonly map: Heatmap,
    selector: Selector,
  ) {
    map.onDraw.push(() => this.schedule());
    this.element.addEventListener("pointerdown", (event) => this.press(event, selector));
  }

  /** At once, since a hidden page draws no map, and text that lagged would name the wrong columns. */
  follow(sheet: Sheet): void {
    this.sheet = sheet;
    this.schedule();
  }

  select(columns: Run[]): void {
    this.selected = columns;
    const has = (column: number) => columns.some(([start, stop]) => start <= column && column < stop);
    for (const [span, { column, tints }] of this.clusters) {
      const chosen = tints.map((_, part) => has(column + part));
      span.classList.toggle("exo-selected", !chosen.includes(false));
      if (tints.length === 1) continue;
      const stops = tints.map((tint, part) => {
        const [from, to] = [part, part + 1].map((edge) => `${(100 * edge) / tints.length}%`);
        return `${chosen[part] ? "var(--exo-part)" : tint} ${from} ${to}`;
      });
      span.style.setProperty("--exo-slices", stops.join());
    }
  }

  private schedule(): void {
    const { grid, across } = this.map;
    const wanted = [grid, across.first, across.stop];
    if (wanted.every((part, index) => part === this.written[index])) return;
    const isNew = grid !== this.written[0] || !this.written[2];
    this.written = wanted;
    clearTimeout(this.timer);
    if (isNew) this.write();
    else this.timer = setTimeout(() => this.write(), DELAY_MS);
  }

  private write(): void {
    const { element, sheet } = this;
    const { grid, across } = this.map;
    if (!sheet || !grid) return;
    const { first, stop } = across;
    const [cut, resumed] = [first + MOST_AT_EACH_END, stop - MOST_AT_EACH_END];
    const wasAtEnd =
      element.scrollTop > 0 && element.scrollTop + element.clientHeight >= element.scrollHeight - 2;
    const part = (from: number, to: number) => lines(this.spans(sheet, grid, from, to));
    this.clusters = new Map();
    if (cut + MOST_AT_EACH_END / 3 >= resumed) fill(element, ...part(first, stop));
    else fill(element, ...part(first, cut), gap("… zoom in to read more …"), ...part(resumed, stop));
    if (wasAtEnd) element.scrollTop = element.scrollHeight;
    this.select(this.selected);
  }

  private *spans(sheet: Sheet, grid: Grid, first: number, stop: number): Generator<HTMLElement> {
    const start = first - (sheet.token(first)?.part ?? 0);
    for (let column = start; column < stop; column++) {
      const token = sheet.token(column);
      if (token?.part === 0) {
        const { position, parts, text } = token;
        const tints = Array.from({ length: parts }, (_, part) => tintOf(grid, column + part));
        const span = h(
          "span",
          {
            class: parts > 1 && `exo-shared exo-${directionOf(text)}`,
            dir: text.includes("\\x") && "ltr", // or stray bytes would read backwards
            "data-position": position,
            "data-parts": parts > 1 && parts,
            title: parts > 1 ? `positions ${position}–${position + parts - 1}` : `position ${position}`,
            style: parts > 1 ? `--exo-parts:${parts}` : `--exo-tint:${tints[0]}`,
          },
          visible(text),
        );
        this.clusters.set(span, { column, tints });
        yield span;
      } else if (!token && (column === start || sheet.token(column - 1))) {
        const run = sheet.gapAt(column);
        if (run) yield gap(`${whole(run[1] - run[0])} evicted`);
      }
    }
  }

  /** A click takes one token of a cluster, and a drag takes whole ones. */
  private press(event: PointerEvent, selector: Selector): void {
    const span = event.target as HTMLElement;
    const from = this.clusters.get(span);
    if (event.button || !from) return;
    const picked = from.column + partAt(span, event.clientX, from.tints.length);
    const last = ({ column, tints }: Cluster) => column + tints.length - 1;
    let hasMoved = false;
    const move = (now: PointerEvent) => {
      const to = this.clusters.get(document.elementFromPoint(now.clientX, now.clientY) as HTMLElement);
      if (!to || (to.column === from.column && !hasMoved)) return;
      hasMoved = true;
      if (to.column < from.column) selector.sweep(last(from), to.column, mannerOf(event));
      else selector.sweep(from.column, last(to), mannerOf(event));
    };
    this.map.surface.canvas.focus({ preventScroll: true, focusVisible: false } as FocusOptions);
    drag(event, move, () => hasMoved || selector.pick(picked, mannerOf(event)));
  }
}

/** Each line of the text takes its own direction. They run on to save room, unless one is right-to-left. */
function lines(spans: Iterable<HTMLElement>): HTMLElement[] {
  const groups: HTMLElement[][] = [[]];
  for (const span of spans) {
    groups.at(-1)!.push(span);
    if (span.textContent?.includes("↵")) groups.push([]);
  }
  return groups
    .filter((group) => group.length)
    .map((group) => {
      const text = group.map((span) => (span.dir ? "" : span.textContent)).join("");
      return h("span", { dir: directionOf(text) }, ...group);
    });
}

function gap(text: string): HTMLElement {
  return h("span", { class: "exo-gap", dir: "ltr" }, text);
}

function partAt(span: HTMLElement, x: number, parts: number): number {
  const { left, width } = span.getBoundingClientRect();
  const part = clamp(Math.floor(((x - left) / width) * parts), 0, parts - 1);
  return span.classList.contains("exo-rtl") ? parts - 1 - part : part;
}

function tintOf({ rows, columns, levels }: Grid, column: number): string {
  const known = Array.from({ length: rows }, (_, row) => levels[row * columns + column]!).filter(Boolean);
  const mean = known.reduce((sum, level) => sum + level, 0) / 255 / (known.length || 1);
  return `color-mix(in srgb, var(--exo-good) ${Math.round(55 * mean ** 2)}%, transparent)`;
}
