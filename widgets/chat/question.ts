/** A message that the model did not write. */

import { button, iconButton, once } from "../shared/controls";
import { fill, h, setText } from "../shared/dom";
import { editIcon } from "../shared/icons";
import { copyButton } from "./copy";
import { setDirectedText } from "../shared/direction";
import { Field } from "./field";
import type { Place, Row, Services } from "./rows";
import type { Entry } from "./state";

export class Question implements Row {
  readonly element = h("article", { class: "exo-question", "aria-label": "You" });
  #text = h("div", { class: "exo-bubble" });
  #edit = iconButton(
    editIcon,
    "Edit",
    once(() => this.#begin()),
  );
  #actions = h(
    "div",
    { class: "exo-actions" },
    copyButton("Copy", () => this.#text.textContent),
    this.#edit,
  );
  #askAgain = button(
    "Ask again",
    once(() => void this.#submit()),
    "primary",
  );
  #field: Field | null = null;
  #isAsking = false;
  #turn = 0;

  constructor(private readonly services: Services) {
    this.#end();
  }

  update(entry: Entry, place: Place): void {
    if (entry.text !== this.#text.textContent) this.close();
    setDirectedText(this.#text, entry.text);
    this.#turn = place.turn;
    this.#edit.disabled = this.#askAgain.disabled = place.isLocked;
  }

  /** The question that was being edited is gone, and what was typed for it should not be. */
  close(): void {
    if (!this.#field) return;
    const { value } = this.#field;
    if (!this.#isAsking && value !== this.#text.textContent) this.services.giveBack(value);
    this.#end();
  }

  #begin(): void {
    const cancel = () => {
      this.#end();
      this.#edit.focus();
    };
    const field = (this.#field = new Field("Edited message", () => void this.#submit(), cancel));
    field.value = this.#text.textContent;
    const hint = h("span", { class: "exo-muted" }, "This replaces everything after it.");
    const buttons = h("div", {}, hint, button("Cancel", once(cancel)), this.#askAgain);
    fill(this.element, h("div", { class: "exo-editor" }, field.element, buttons));
    field.input.focus();
  }

  async #submit(): Promise<void> {
    const text = this.#field?.value;
    if (!text?.trim() || this.#askAgain.disabled) return;
    this.#isAsking = true;
    const isTaken = await this.services.ask({ kind: "again", turn: this.#turn, text });
    this.#isAsking = false;
    if (isTaken) this.#end();
    else if (!this.#field) this.services.giveBack(text);
  }

  #end(): void {
    this.#field = null;
    fill(this.element, this.#actions, this.#text);
  }
}

export class Instruction implements Row {
  #text = h("div");
  #role = h("b");
  readonly element = h("article", { class: "exo-instruction" }, this.#role, this.#text);

  update({ role, text }: Pick<Entry, "role" | "text">): void {
    setText(this.#role, role);
    setDirectedText(this.#text, text);
  }
}
