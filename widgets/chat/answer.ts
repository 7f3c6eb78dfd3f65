/** A message of the model's, with the results of its calls. */

import { iconButton, once } from "../shared/controls";
import { h, setText } from "../shared/dom";
import { counted } from "../shared/format";
import { refreshIcon } from "../shared/icons";
import { copyButton } from "./copy";
import { Reasoning, callFold } from "./folds";
import { Markdown, asCode } from "./markdown";
import { Probabilities } from "./probabilities";
import type { Place, Row, Services } from "./rows";
import type { Entry } from "./state";
import { pace } from "./statusbar";

const ENDINGS = { length: "cut off at the token limit", cancelled: "stopped", failed: "failed" };

export class Answer implements Row {
  readonly element: HTMLElement;
  #reasoning: Reasoning;
  #markdown: Markdown;
  #probabilities: Probabilities;
  #calls = h("div");
  #callKeys: string[] = [];
  #remark = h("div", { class: "exo-notice" });
  #facts = h("span");
  #ending = h("span", { class: "exo-ending" });
  #regenerate = iconButton(
    refreshIcon,
    "Regenerate",
    once(() => void this.services.ask({ kind: "again", turn: -1 })),
  );
  #footer = h(
    "footer",
    {},
    copyButton("Copy", () => this.#shown?.[0].text ?? ""),
    this.#regenerate,
    this.#facts,
    this.#ending,
  );
  #shown: [Entry, Place] | null = null;

  constructor(private readonly services: Services) {
    this.#reasoning = new Reasoning(services.parts);
    this.#markdown = new Markdown(services.parts);
    this.#probabilities = new Probabilities(services, () => this.#shown && this.update(...this.#shown));
    const { tokens, note } = this.#probabilities;
    const parts = [this.#reasoning.element, this.#markdown.element, tokens.element, note, this.#calls];
    const attributes = { class: "exo-answer", "aria-label": "Assistant" };
    this.element = h("article", attributes, ...parts, this.#remark, this.#footer);
  }

  update(entry: Entry, place: Place): void {
    this.#shown = [entry, place];
    this.element.setAttribute("aria-busy", `${place.isLive}`);
    this.#updateBody(entry, place);
    this.#updateCalls(entry, place);
    this.#remark.hidden = !entry.remark;
    setText(this.#remark, entry.remark);
    this.#footer.hidden = place.isLive || (!place.isLast && entry.calls.length > 0);
    this.#regenerate.hidden = !place.isLast || place.turn < 0;
    this.#regenerate.disabled = place.isLocked;
    const tokens = entry.tokenCount && counted(entry.tokenCount, "token");
    setText(this.#facts, [tokens, entry.speed && pace(entry.speed)].filter(Boolean).join(" · "));
    const isEmpty = !entry.text && !entry.calls.length;
    setText(this.#ending, entry.ending ? ENDINGS[entry.ending] : isEmpty ? "no answer" : "");
  }

  #updateBody(entry: Entry, place: Place): void {
    const asTokens = this.#probabilities.update(entry, place);
    this.#markdown.element.hidden = asTokens;
    this.#reasoning.update(
      asTokens ? "" : entry.reasoning,
      place.isLive && !entry.text && !entry.calls.length,
    );
    if (!asTokens)
      this.#markdown.update(entry.isJson && entry.text ? asCode(entry.text, "json") : entry.text);
  }

  #updateCalls({ calls }: Entry, { results, isLive }: Place): void {
    const folds = this.#calls.children;
    while (folds.length > calls.length) this.#calls.lastElementChild?.remove();
    calls.forEach((call, index) => {
      const result = results.find((each, place) => (each.callId ? each.callId === call.id : place === index));
      const key = [call.id, call.source, result?.ending, result?.text, isLive].join("\0");
      const old = folds[index];
      if (old && key === this.#callKeys[index]) return;
      this.#callKeys[index] = key;
      const fold = callFold(call, result, isLive);
      fold.toggleAttribute("open", old?.hasAttribute("open") ?? false);
      if (old) old.replaceWith(fold);
      else this.#calls.append(fold);
    });
  }
}
