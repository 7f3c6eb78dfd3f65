/** The box for the next message, with its button, and the kernel's remarks on the last turn. */

import { button, icon, once } from "../shared/controls";
import { fill, h } from "../shared/dom";
import { runIcon, stopIcon } from "../shared/icons";
import { Field } from "./field";
import type { Services } from "./rows";

export class Composer {
  #field = new Field("Message", () => void this.#submit());
  #send = button(
    [icon(runIcon), "Send"],
    once(() => void this.#submit()),
    "primary",
  );
  #stop = button(
    [icon(stopIcon), "Stop"],
    once(() => this.services.session.stop()),
  );
  #remarks = h("div", { class: "exo-alerts", "aria-live": "polite" });
  #told = "";
  #sent: { turn: string; text: string } | null = null;
  readonly element = h(
    "div",
    {},
    this.#remarks,
    h("div", { class: "exo-composer" }, this.#field.element, this.#send, this.#stop),
  );

  constructor(private readonly services: Services) {
    const { input } = this.#field;
    input.placeholder = "Message";
    input.title = "Enter sends, Shift+Enter starts a line, and Escape stops the answer";
    input.addEventListener("input", () => (services.session.store.draft = input.value));
    this.#field.value = services.session.store.draft;
  }

  focus(): void {
    this.#field.input.focus({ preventScroll: true });
  }

  update(): void {
    const { session } = this.services;
    const { turn, activity, isVoid, notices } = session.state.status;
    this.#send.hidden = session.isBusy;
    this.#send.disabled = !session.canSend;
    this.#stop.hidden = !session.isBusy;
    if (this.#sent?.turn === turn && activity === "idle") {
      if (isVoid) this.giveBack(this.#sent.text);
      this.#sent = null;
    }
    if (this.#told !== (this.#told = JSON.stringify(notices)))
      fill(this.#remarks, ...notices.map((text) => h("div", { class: "exo-notice" }, text)));
  }

  /** A turn that fails before any token leaves the conversation, and its question then returns to the box. */
  keepUntilAnswered(turn: string, text: string): void {
    this.#sent = { turn, text };
    this.update();
  }

  giveBack(text: string): void {
    this.#write([text, this.#field.value].filter(Boolean).join("\n"));
  }

  #write(text: string): void {
    this.#field.value = this.services.session.store.draft = text;
  }

  async #submit(): Promise<void> {
    const text = this.#field.value;
    if (!text.trim() || !this.services.session.canSend) return;
    this.#write("");
    if (!(await this.services.ask({ kind: "send", text }))) this.giveBack(text);
  }
}
