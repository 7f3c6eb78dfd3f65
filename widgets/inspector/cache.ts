/** The inspector of a cache. */

import { iconButton } from "../shared/controls";
import { fill, h, setText } from "../shared/dom";
import { counted, rankColour } from "../shared/format";
import { closeIcon } from "../shared/icons";
import type { Link } from "../shared/link";
import { indicator, notices } from "../shared/notices";
import { Actions } from "./actions";
import { alertOf, Choice, legend, menu, navigator, offer } from "./controls";
import { Heatmap } from "./heatmap";
import { drive } from "./input";
import { Passage } from "./passage";
import { Selection } from "./selection";
import { type Focus, type Frame, type Metric, type Scale, Sheet } from "./sheet";
import { named } from "./tokens";
import { amount, size, whole } from "./words";

const METRICS = { keys: "Key norm", values: "Value norm", attention: "Attention received" };
const SCALES: [Scale, string][] = [
  ["layer", "Per layer"],
  ["log", "Log"],
  ["linear", "Linear"],
];
const KEYS =
  "Arrow keys move, Enter shows what a token attends to, Shift and an arrow select, Delete evicts, plus and minus zoom.";

const CHANGED_COPY = "This copy has been changed, so it no longer equals the conversation's cache.";

/** A head of a map of norms is a key-value head. The kernel carries the choice over to other measures. */
type Change = Partial<Focus> | { kv_head: number | null };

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
  private readonly head = menu("Head", (head) => this.chooseHead(head ? Number(head) : null));
  private readonly scale = menu("Colour scale", (scale) => this.rescale(scale as Scale));
  private readonly facts = h("span", { class: "exo-facts exo-known" });
  private readonly growing = h("span", { class: "exo-growing exo-known", hidden: true });
  private readonly ranks = h("span", { class: "exo-ranks exo-muted" });
  private readonly legend = h("span", { class: "exo-known" });
  private readonly query = h("span");
  private readonly chip = h("span", { class: "exo-chip" }, this.query);
  private readonly alert = alertOf();
  private readonly note = h("div", { class: "exo-note exo-known", role: "note" });
  private readonly scales: Record<"norm" | "attention", Scale> = { norm: "layer", attention: "log" };
  private readonly body: HTMLElement;
  private readonly unanswered = new Map<number, Change>();
  private asked = 0;
  private sheet: Sheet | undefined;

  constructor(
    private readonly link: Link,
    root: HTMLElement,
  ) {
    this.map = new Heatmap("Heat map of layers by tokens", link.signal);
    this.passage = new Passage(this.map, this.selection);
    this.actions = new Actions(link);
    drive(this.map, this.selection);
    const { canvas } = this.map.surface;
    canvas.setAttribute("aria-description", KEYS);
    canvas.addEventListener(
      "keydown",
      ({ key, repeat }) => ["Delete", "Backspace"].includes(key) && !repeat && this.actions.act("evict"),
    );
    this.chip.append(
      iconButton(closeIcon, "Stop showing this token's attention", () => this.selection.clear()),
    );
    const parts = [this.map.element, navigator(this.map, this.ranks), this.passage.element];
    this.body = h("div", { class: "exo-body exo-known" }, ...parts);
    this.parts = [
      h(
        "div",
        { class: "exo-heading" },
        this.facts,
        h("span", { class: "exo-state" }, this.growing, indicator(link, root)),
      ),
      notices(link),
      h(
        "div",
        { class: "exo-bar" },
        this.metric.element,
        this.head,
        this.chip,
        h("span", { class: "exo-end" }, this.scale, this.legend),
      ),
      this.alert.element,
      this.body,
      this.note,
      this.actions.element,
    ];
    link.watch(["frame"], () => this.showFrame());
    link.watch(["wanted", "growth", "outdated", "origin"], () => this.showState());
    link.onChange(() => this.showState());
  }

  private get canMeasure(): boolean {
    return this.link.isUsable && this.link.liveness.state !== "gone";
  }

  private chooseHead(head: number | null): void {
    this.ask(this.sheet?.showsAttention ? { head } : { kv_head: head });
  }

  /** Each has a number, or going back to a choice that is still under way would count as that one. */
  private ask(change: Change): void {
    const wanted = this.link.get<Focus>("wanted");
    const isSame = JSON.stringify({ ...wanted, ...change }) === JSON.stringify(wanted);
    if (!this.canMeasure || (isSame && !this.unanswered.size)) return;
    const number = this.asked++;
    this.unanswered.set(number, change);
    void this.link.act({ type: "focus", change, number }, "Measuring").then(() => {
      this.unanswered.delete(number);
      this.showState();
    });
  }

  private rescale(scale: Scale): void {
    this.scales[this.sheet?.showsAttention ? "attention" : "norm"] = scale;
    this.showGrid();
  }

  private showFrame(): void {
    const frame = this.link.get<Frame>("frame");
    if (!frame.pieces) return; // the kernel has let go of it, and sends it again
    this.sheet = new Sheet(frame);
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
    this.body.hidden = !sheet.tokens.length;
    this.map.show(sheet.grid(scale));
    this.passage.follow(sheet);
  }

  private showSelection(): void {
    const { columns, tokens } = this.selection;
    this.map.select(columns);
    this.passage.select(columns);
    if (this.sheet) this.actions.select(this.sheet, tokens);
  }

  /** The controls say what the map shows. What has only been asked for is marked as awaited. */
  private showState(): void {
    const { sheet, link } = this;
    this.alert.say(sheet?.frame.problem ?? "");
    const notes = [link.get("origin") === "changed copy" && CHANGED_COPY, sheet?.frame.note];
    setText(this.note, notes.filter(Boolean).join(" "));
    this.note.hidden = !this.note.textContent;
    const query = sheet?.tokenAt(sheet.frame.focus.query ?? -1);
    this.chip.hidden = !query;
    if (query) setText(this.query, `What ${named(query)} attends to`);
    this.metric.enable(this.canMeasure);
    this.chip.querySelector("button")!.disabled = this.head.disabled = !this.canMeasure;
    if (!sheet) return;
    const [{ frame }, wanted] = [sheet, link.get<Focus>("wanted")];
    const isAwaiting = this.canMeasure && (this.unanswered.size > 0 || link.liveness.state === "updating");
    const awaited = isAwaiting ? wanted : frame.focus;
    // A busy kernel has not heard what was asked for, so `wanted` lacks it.
    const asked = this.canMeasure ? [...this.unanswered.values()] : [];
    this.metric.show(metricOf(frame.focus), metricOf(Object.assign({}, awaited, ...asked) as Focus));
    const heads = Array.from({ length: frame.heads }, (_, head): [string, string] => [
      `${head}`,
      `Head ${head}`,
    ]);
    // A menu that sprang back until the map came would make its arrow keys useless.
    const head = isAttention(awaited) === sheet.showsAttention ? awaited.head : frame.focus.head;
    const chosen = isAwaiting && this.unanswered.size ? this.head.value : `${head ?? ""}`;
    offer(this.head, [["", "All heads"], ...heads], chosen);
    this.head.classList.toggle("exo-awaited", this.head.value !== `${frame.focus.head ?? ""}`);
    const isAway = link.liveness.state === "updating" && !link.isUsable;
    this.body.classList.toggle("exo-stale", isAway || (this.canMeasure && link.get<boolean>("outdated")));
    const growth = this.canMeasure ? link.get<string>("growth") : "";
    const state = `${growth}${isAttention(wanted) ? ": attention is measured when it ends" : ""}`;
    fill(this.facts, ...facts(frame));
    setText(this.growing, state);
    this.growing.hidden = !growth;
    fill(this.ranks, ...frame.ranks.map(rankFacts));
  }
}

function metricOf({ metric, query }: Focus): Metric | undefined {
  return query === null ? metric : undefined;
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
