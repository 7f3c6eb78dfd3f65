/** The parts of an answer that are folded away: reasoning, and tool calls. */

import { icon } from "../shared/controls";
import { h, setText } from "../shared/dom";
import { caretRightIcon, checkIcon, closeIcon } from "../shared/icons";
import { Markdown } from "./markdown";
import type { Parts } from "./parts";
import type { Call, Entry } from "./state";

const GLIMPSE = 200; // characters

export class Reasoning {
  #title = h("span");
  #glimpse = h("span", { class: "exo-glimpse", dir: "auto", "aria-hidden": "true" });
  #body: Markdown;
  #text = "";
  readonly element = h(
    "details",
    { class: "exo-reasoning", ontoggle: () => this.#draw() },
    h("summary", {}, icon(caretRightIcon), this.#title, this.#glimpse),
  );

  constructor(parts: Parts) {
    this.#body = new Markdown(parts);
    this.element.append(this.#body.element);
  }

  update(text: string, isThinking: boolean): void {
    this.#text = text;
    this.element.hidden = !text.trim();
    setText(this.#title, isThinking ? "Thinking…" : "Reasoning");
    setText(this.#glimpse, isThinking ? text.slice(-GLIMPSE / 2).replace(/^\S*\s/, "") : "");
    this.#draw();
  }

  #draw(): void {
    if (this.element.open) this.#body.update(this.#text);
  }
}

/** The summary has the beginning of the call and of its result. Unfolded, it has all. */
export function callFold(call: Call, result: Entry | undefined, isRunning: boolean): HTMLElement {
  const hasFailed = Boolean(call.error || result?.ending);
  const outcome = result?.text ?? (call.error || (isRunning ? "running…" : "no result yet"));
  const sign = hasFailed
    ? icon(closeIcon)
    : result
      ? icon(checkIcon)
      : isRunning && h("span", { class: "exo-spinner" });
  return h(
    "details",
    { class: `exo-call${hasFailed ? " exo-failed" : ""}` },
    h(
      "summary",
      {},
      icon(caretRightIcon),
      h("span", { class: "exo-unseen" }, hasFailed ? "Failed tool call" : "Tool call"),
      h("code", {}, call.source.slice(0, GLIMPSE)),
      h("span", { class: "exo-glimpse" }, `→ ${outcome.slice(0, GLIMPSE)}`),
      sign,
    ),
    h(
      "dl",
      {},
      h("dt", {}, "Call"),
      h("dd", {}, call.source),
      h("dt", {}, "Result"),
      h("dd", { dir: "auto" }, outcome),
    ),
  );
}
