/** The logit lens: what the model would predict if each layer were its last. */

import { button, iconButton } from "../shared/controls";
import { h, setText } from "../shared/dom";
import { caretLeftIcon, caretRightIcon } from "../shared/icons";
import { bufferOf } from "./buffers";
import { leveller, linear } from "./colours";
import { enable, isEnabled, legend, navigator } from "./controls";
import type { Cell, Grid } from "./grid";
import { Heatmap } from "./heatmap";
import { drive } from "./input";
import { named, type Token } from "./tokens";
import type { TraceLink } from "./trace_link";
import { label, percent, quoted, whole } from "./words";

/** Page 0 has the last tokens. */
interface Lens {
  page: number;
  pages: number;
  layers: number[];
  positions: number[];
  pieces: string[][][];
  probs: DataView;
}

/** Each page is computed on the ranks, so without the model only the one that is shown can be read. */
export class LensPanel {
  readonly element: HTMLElement;
  private readonly earlier = iconButton(caretLeftIcon, "Earlier tokens", () => this.turn(this.earlier, 1));
  private readonly later = iconButton(caretRightIcon, "Later tokens", () => this.turn(this.later, -1));
  private readonly retry = button("Read the lens", () => void this.read(0));
  private readonly note = h("div", { class: "exo-note", role: "note" });
  private readonly waiting = h("div", { class: "exo-muted exo-empty" }, "Reading the lens…");
  private readonly empty = h("div", { class: "exo-empty" }, this.retry);
  private isReading = false;
  private hasFailed = false;

  constructor(
    private readonly link: TraceLink,
    inputs: Token[],
  ) {
    const range = h("span");
    const pager = h("span", { class: "exo-pager" }, this.earlier, range, this.later);
    const map = new Heatmap("Logit lens: the likeliest next token at each layer and position", link.signal);
    const remark = h(
      "span",
      { class: "exo-muted" },
      "The likeliest next token, if each layer were the last.",
    );
    const scale = h("span", { class: "exo-end" }, legend("0%", "100%"));
    const body = h(
      "div",
      {},
      h("div", { class: "exo-bar" }, remark, pager, scale),
      map.element,
      navigator(map),
    );
    this.element = h("div", { hidden: true }, this.note, this.waiting, this.empty, body);
    drive(map);
    link.watch(["lens"], () => {
      const { pages, positions } = this.lens;
      body.hidden = !positions;
      this.update();
      if (!positions) return;
      pager.hidden = pages < 2;
      setText(range, `Positions ${whole(positions[0]!)}–${whole(positions.at(-1)!)}`);
      map.show(gridOf(this.lens, inputs));
    });
    link.onChange(() => this.update());
  }

  setOpen(isOpen: boolean): void {
    this.element.hidden = !isOpen;
    this.update();
  }

  private get lens(): Lens {
    return this.link.get("lens");
  }

  private turn(control: HTMLElement, by: number): void {
    if (isEnabled(control)) void this.read(this.lens.page + by);
  }

  private async read(page: number): Promise<void> {
    this.isReading = true;
    this.hasFailed = !(await this.link.act({ type: "lens", page }, "Reading the lens"));
    this.isReading = false;
    this.update();
  }

  private update(): void {
    const { link } = this;
    const { page, pages } = this.lens;
    const { state, note } = link.modelAvailability;
    const canRead = link.isUsable && link.liveness.state !== "gone" && state === "current";
    if (!canRead) this.hasFailed = false; // so it tries again when the model is back
    if (canRead && !pages && !this.element.hidden && !this.isReading && !this.hasFailed) void this.read(0);
    enable(this.earlier, canRead && !this.isReading && page + 1 < pages);
    enable(this.later, canRead && !this.isReading && page > 0);
    this.note.hidden = state === "current" || pages === 1;
    setText(this.note, `${pages ? "Other pages of the lens need" : "The lens needs"} the model. ${note}`);
    this.waiting.hidden = Boolean(pages) || !this.isReading;
    this.empty.hidden = Boolean(pages) || this.isReading || !canRead;
  }
}

function gridOf({ layers, positions, pieces, ...lens }: Lens, inputs: Token[]): Grid {
  const probs = new Float32Array(bufferOf(lens.probs));
  const [level, top] = [leveller([0, 1], linear), probs.length / layers.length / positions.length];
  const ranked = ({ row, column }: Cell) => pieces[row]![column]!;
  const token = (column: number) => inputs[positions[column]!]!;
  return {
    rows: layers.length,
    columns: positions.length,
    levels: Uint8Array.from({ length: probs.length / top }, (_, index) => level(probs[index * top]!)),
    keepsPeaks: true,
    columnWidths: [58, 120],
    rowHeight: layers.length > 16 ? 16 : 22,
    rowLabel: (row) => `L${layers[row]}`,
    token,
    cellText: (cell) => label(ranked(cell)[0]!),
    describe: (cell) => [
      `After ${named(token(cell.column))}, at layer ${layers[cell.row]}`,
      ...ranked(cell).map((piece, rank) => {
        const prob = probs[(cell.row * positions.length + cell.column) * top + rank]!;
        return `${percent(prob)}  ${quoted(piece)}`;
      }),
    ],
  };
}
