/** The inspector of a cache. */

import { iconButton } from "../shared/controls";
import { fill, h, setText } from "../shared/dom";
import { counted, rankColour } from "../shared/format";
import { closeIcon } from "../shared/icons";
import { Actions } from "./actions";
import { alertOf, Choice, legend, menu, navigator, offer } from "./controls";
import { Heatmap } from "./heatmap";
import { drive } from "./input";
import type { Link } from "./link";
import { Passage } from "./passage";
import { Selection } from "./selection";
import { type Focus, type Frame, type Layer, type Metric, type Scale, Sheet } from "./sheet";
import { amount, quoted, size, whole } from "./words";

const METRICS = { keys: "Key norm", values: "Value norm", attention: "Attention received" };
const SCALES: [Scale, string][] = [
  ["layer", "Per layer"],
  ["log", "Log"],
  ["linear", "Linear"],
];
const KEYS =
  "Arrow keys move, Enter shows what a token attends to, Shift and an arrow select, Delete evicts, plus and minus zoom.";

export class CacheView {
  readonly parts: HTMLElement[];
  private readonly map: Heatmap;
  private readonly passage: Passage;
  private readonly actions: Actions;
  private readonly selection = new Selection(
    () => this.showSelection(),
    (query) => this.ask({ query }),
  );
  private readonly metric = new Choice<Metric>("Measure", METRICS, (metric) =>
    this.ask({ metric, query: null }),
  );
  private readonly head = menu("Head", (head) => this.ask({ head: head ? Number(head) : null }));
  private readonly scale = menu("Colour scale", (scale) => this.rescale(scale as Scale));
  private readonly facts = h("span", { class: "exo-facts" });
  private readonly ranks = h("span", { class: "exo-ranks exo-muted" });
  private readonly legend = h("span");
  private readonly query = h("span");
  private readonly chip = h("span", { class: "exo-chip" }, this.query);
  private readonly alert = alertOf();
  private readonly note = h("div", { class: "exo-note", role: "note" });
  private readonly scales: Record<"norm" | "attention", Scale> = { norm: "layer", attention: "log" };
  private focus: Focus = { metric: "keys", head: null, query: null };
  private sheet: Sheet | undefined;

  constructor(private readonly link: Link) {
    this.map = new Heatmap("Heat map of layers by tokens", link.signal);
    this.passage = new Passage(this.map, this.selection);
    this.actions = new Actions(link);
    drive(this.map, this.selection);
    const { canvas } = this.map.surface;
    canvas.setAttribute("aria-description", KEYS);
    canvas.addEventListener(
      "keydown",
      ({ key }) => ["Delete", "Backspace"].includes(key) && this.actions.act("evict"),
    );
    this.chip.append(
      iconButton(closeIcon, "Stop showing this token's attention", () => this.selection.clear()),
    );
    this.parts = [
      h("div", { class: "exo-heading" }, this.facts, link.activity, this.ranks),
      h(
        "div",
        { class: "exo-bar" },
        this.metric.element,
        this.head,
        this.chip,
        h("span", { class: "exo-end" }, this.scale, this.legend),
      ),
      this.alert.element,
      h("div", { class: "exo-body" }, this.map.element, navigator(this.map), this.passage.element),
      this.note,
      this.actions.element,
    ];
    link.watch(["frame"], () => this.showFrame());
    link.watch(["gone", "growing"], () => this.showState());
  }

  /** Norms have key-value heads and attention has query heads, so a head does not carry over. */
  private ask(change: Partial<Focus>): void {
    const [old, focus] = [this.focus, { ...this.focus, ...change }];
    if (isAttention(old) !== isAttention(focus)) focus.head = null;
    if (JSON.stringify(focus) === JSON.stringify(old)) return;
    this.focus = focus;
    this.link.request("focus", focus);
    this.showState();
  }

  private rescale(scale: Scale): void {
    this.scales[this.sheet?.showsAttention ? "attention" : "norm"] = scale;
    this.showGrid();
  }

  private showFrame(): void {
    const frame = this.link.get<Frame>("frame");
    if (!frame.pieces) return; // the kernel has let go of it, and sends it again
    this.sheet = new Sheet(frame, this.link.get<Layer[]>("layers"));
    if (!this.link.get("growing")) this.focus = frame.focus;
    const heads = Array.from({ length: frame.heads }, (_, head): [string, string] => [
      `${head}`,
      `Head ${head}`,
    ]);
    offer(this.head, [["", "All heads"], ...heads], `${frame.focus.head ?? ""}`);
    this.passage.follow(this.sheet);
    this.selection.follow(this.sheet);
    this.showGrid();
    this.showState();
  }

  private showGrid(): void {
    const { sheet } = this;
    if (!sheet) return;
    const scale = this.scales[sheet.showsAttention ? "attention" : "norm"];
    const [low, high] = sheet.frame.limits[scale][0]!.map(amount) as [string, string];
    const ends = { layer: ["low", "high"], log: [`≤${low}`, `≥${high}`], linear: [low, high] } as const;
    offer(this.scale, SCALES, scale);
    fill(this.legend, legend(ends[scale][0], ends[scale][1]));
    this.map.element.parentElement!.hidden = !sheet.tokens.length;
    this.map.show(sheet.grid(scale));
  }

  private showSelection(): void {
    const { columns, positions } = this.selection;
    this.map.select(columns);
    this.passage.select(columns);
    if (this.sheet) this.actions.select(this.sheet, positions);
  }

  private showState(): void {
    const { sheet, link, focus } = this;
    const [gone, growing] = [link.get<string>("gone"), link.get<boolean>("growing")];
    this.alert.say(gone || (sheet?.frame.problem ?? ""));
    setText(this.note, sheet?.frame.note ?? "");
    this.note.hidden = !sheet?.frame.note;
    this.chip.hidden = focus.query === null;
    if (!sheet) return;
    this.map.element.parentElement!.classList.toggle("exo-stale", Boolean(gone));
    this.metric.show(focus.query === null ? focus.metric : undefined);
    setText(this.query, `What ${quoted(sheet.pieceAt(focus.query ?? 0))} attends to`);
    const state = isAttention(focus) ? "generating: key norms until it ends" : "generating";
    fill(this.facts, ...facts(sheet.frame), growing && h("span", { class: "exo-growing" }, state));
    fill(this.ranks, ...sheet.frame.ranks.map(rankFacts));
  }
}

function isAttention({ metric, query }: Focus): boolean {
  return metric === "attention" || query !== null;
}

function facts({ model, pieces, per_head, length, ranks }: Frame): HTMLElement[] {
  const evicted = length > pieces.length ? [`${whole(length - pieces.length)} evicted`] : [];
  const memory = size(ranks.reduce((sum, rank) => sum + rank.bytes, 0));
  const details = [counted(pieces.length, "token"), per_head, ...evicted, memory].filter(Boolean).join(" · ");
  return [h("strong", {}, `Cache of ${model}`), h("span", { class: "exo-muted" }, details)];
}

function rankFacts({ rank, host, start, stop, bytes: held }: Frame["ranks"][number]): HTMLElement {
  const attributes = {
    style: `--exo-rank:${rankColour(rank)}`,
    title: `Layers ${start}–${stop - 1} on ${host}`,
  };
  return h("span", attributes, `rank ${rank}: ${size(held)}`);
}
