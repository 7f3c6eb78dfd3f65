/** The selection, what can be done with it, and what came of that. */

import { button, icon, once } from "../shared/controls";
import { fill, h, setText } from "../shared/dom";
import { counted } from "../shared/format";
import { caretLeftIcon, cutIcon, duplicateIcon, undoIcon } from "../shared/icons";
import type { Link } from "../shared/link";
import { enable, isEnabled } from "./controls";
import { type Outcome, outcomeParts } from "./outcome";
import type { Sheet } from "./sheet";
import { named, textOf, type Token } from "./tokens";
import { quoted, size, whole } from "./words";

const ACTIONS = {
  evict: [cutIcon, "Evict", "Drop the selected tokens from every layer (Delete)"],
  rewind: [caretLeftIcon, "Rewind", "Drop everything after the selection"],
  fork: [duplicateIcon, "Fork", "Copy the cache, up to the end of the selection, into a new variable"],
  undo: [undoIcon, "Undo", "Take back the last eviction or rewind"],
} as const;
type Name = keyof typeof ACTIONS;
const MOST_QUOTED = 24; // tokens

export class Actions {
  readonly element: HTMLElement;
  private readonly summary = h("span", { class: "exo-summary" });
  private readonly kept = h("span");
  private readonly keeping: HTMLElement;
  private readonly release: HTMLElement;
  private readonly question = h("div", { class: "exo-question", role: "alertdialog", hidden: true });
  private readonly buttons = new Map<Name, HTMLElement>();
  private sheet: Sheet | undefined;
  private tokens: Token[] = [];
  private isActing = false;

  constructor(private readonly link: Link) {
    for (const name of Object.keys(ACTIONS) as Name[]) {
      const [source, text, title] = ACTIONS[name];
      const press = once(() => this.act(name));
      this.buttons.set(name, Object.assign(button([icon(source), text], press), { title }));
    }
    const onclick = once(() => isEnabled(this.release) && this.askToRelease());
    this.release = h("button", { type: "button", class: "exo-link", onclick }, "Release");
    this.keeping = h("div", { class: "exo-keeping exo-muted" }, this.kept, this.release);
    const outcome = h("div", { class: "exo-outcome exo-known" });
    const group = h(
      "div",
      { class: "exo-buttons", role: "group", "aria-label": "Actions" },
      ...this.buttons.values(),
    );
    const bar = h("div", { class: "exo-bar" }, this.summary, group);
    this.element = h("div", {}, bar, this.question, outcome, this.keeping);
    this.question.addEventListener("keydown", ({ key }) => key === "Escape" && this.withdraw());
    const name = () => void link.act({ type: "name" }, "Making a variable");
    link.watch(["outcome"], () => fill(outcome, ...outcomeParts(link.get<Outcome>("outcome"), name)));
    link.watch(["undo", "growth", "outdated"], () => this.update());
    link.onChange(() => this.update());
  }

  select(sheet: Sheet, tokens: Token[]): void {
    if (sheet.frame.version !== this.sheet?.frame.version) this.withdraw();
    [this.sheet, this.tokens] = [sheet, tokens];
    this.update();
  }

  act(name: Name): void {
    if (!this.can(name)) return;
    const positions = name === "undo" ? [] : this.tokens.map((token) => token.position);
    const titles = {
      evict: `Evicting ${counted(positions.length, "token")}`,
      rewind: `Rewinding to position ${whole(positions.at(-1) ?? 0)}`,
      fork: "Forking",
      undo: "Undoing",
    };
    void this.send({ type: "act", name, positions, seen: this.sheet?.frame.version }, titles[name]);
  }

  /** The kernel answers with a question if the action could not be undone. */
  private async send(action: object, title: string): Promise<void> {
    this.withdraw();
    this.isActing = true;
    const question = await this.link.call<string | null>(action, title).catch(() => null); // `notices` has it
    this.isActing = false;
    if (question) this.ask(question, "Do it without undo", { ...action, undoable: false }, title);
    this.update();
  }

  private askToRelease(): void {
    const question = `Then ${counted(this.undo.steps, "step")} can no longer be undone.`;
    const action = { type: "release", seen: this.sheet?.frame.version };
    this.ask(`Release the memory that undo keeps? ${question}`, "Release it", action, "Releasing");
  }

  private ask(question: string, answer: string, action: object, title: string): void {
    const agree = once(() => this.isReady && void this.send(action, title));
    const cancel = button("Cancel", () => this.withdraw());
    fill(this.question, h("span", {}, question), button(answer, agree, "danger"), cancel);
    Object.assign(this.question, { hidden: false, ariaLabel: question });
    if (this.element.closest(".exo-inspector")?.contains(document.activeElement)) cancel.focus();
  }

  private withdraw(): void {
    // On the notebook, the next keys would be its shortcuts.
    if (this.question.contains(document.activeElement)) this.element.closest("section")?.focus();
    this.question.hidden = true;
    fill(this.question);
  }

  private get undo() {
    return this.link.get<{ steps: number; bytes: number }>("undo");
  }

  /** Whether the map is of the cache as it is, and that can be changed now. */
  private get isReady(): boolean {
    const { link } = this;
    const isSettled = !this.isActing && !link.get("growth") && !link.get("outdated");
    return isSettled && link.isUsable && link.liveness.state !== "gone";
  }

  private can(name: Name): boolean {
    if (!this.sheet || !this.isReady) return false;
    const last = this.tokens.at(-1)?.position;
    if (name === "rewind") return last !== undefined && last + 1 < this.sheet.frame.length;
    return name === "undo" ? this.undo.steps > 0 : name === "fork" || last !== undefined;
  }

  private update(): void {
    for (const [name, each] of this.buttons) enable(each, this.can(name));
    enable(this.release, this.isReady);
    const { state } = this.link.liveness;
    const isDead = state === "gone" || state === "disconnected";
    if (isDead) this.withdraw();
    this.element.querySelector(".exo-remark button")?.toggleAttribute("disabled", isDead);
    this.keeping.hidden = !this.undo.steps || isDead;
    setText(
      this.kept,
      `Undo keeps at most ${size(this.undo.bytes)} on the ranks, for ${counted(this.undo.steps, "step")}. `,
    );
    this.summary.classList.toggle("exo-muted", !this.tokens.length);
    setText(this.summary, this.tokens.length || !isDead ? describe(this.tokens) : "");
  }
}

function describe(tokens: Token[]): string {
  const [first, last] = [tokens[0], tokens.at(-1)];
  if (!first || !last) return "Click a token to see what it attends to. Drag to select.";
  if (first === last) return `1 token at ${whole(first.position)}: ${named(first)}`;
  const rest = tokens.findIndex((token, index) => index >= MOST_QUOTED && token.part === 0);
  const text = rest < 0 ? textOf(tokens) : `${textOf(tokens.slice(0, rest))}…`;
  const place = `${whole(first.position)}–${whole(last.position)}`;
  return `${counted(tokens.length, "token")} at ${place}: ${quoted(text)}`;
}
