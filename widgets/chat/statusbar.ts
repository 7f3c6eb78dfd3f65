/** What the model is doing, how fast, and how much of its context is used. */

import { h, setText } from "../shared/dom";
import type { Session } from "./session";

const NEARLY_FULL = 0.9;
const DOING = {
  idle: "",
  reading: "Reading the prompt",
  writing: "Writing",
  calling: "Running a tool",
  paused: "Waiting for Python to read the stream",
  restarting: "Waiting for the model to restart",
};

const number = (value: number) => value.toLocaleString("en-US");

export function pace(speed: number): string {
  return `${speed >= 10 ? number(Math.round(speed)) : speed.toFixed(1)} tokens/s`;
}

class Bar {
  #fill = h("span");
  readonly element: HTMLElement;

  constructor(role: string, label: string) {
    this.element = h("span", { class: "exo-bar", role, "aria-label": label, "aria-valuemin": 0 }, this.#fill);
  }

  update(value: number, most: number): void {
    this.element.setAttribute("aria-valuenow", `${value}`);
    this.element.setAttribute("aria-valuemax", `${most}`);
    this.#fill.style.width = `${Math.min(100, (100 * value) / (most || 1))}%`;
  }
}

export class StatusBar {
  #spinner = h("span", { class: "exo-spinner" });
  #doing = h("span", { role: "status", "aria-label": "Activity" });
  #prefill = new Bar("progressbar", "Prompt read");
  #detail = h("span");
  #context = new Bar("meter", "Context used");
  #used = h("span");
  #announcer = h("span", { class: "exo-unseen", "aria-live": "polite" });
  #wasBusy = false;
  readonly element = h(
    "div",
    { class: "exo-statusbar" },
    h("span", {}, this.#spinner, this.#doing, this.#prefill.element, this.#detail),
    h(
      "span",
      { class: "exo-known", title: "Tokens of the context in use" },
      this.#context.element,
      this.#used,
    ),
    this.#announcer,
  );

  update(session: Session): void {
    const { activity, prefill, speed, used, context } = session.state.status;
    const doing = session.isStopping
      ? "Stopping"
      : session.isBusy
        ? DOING[activity]
        : session.waiting
          ? "Waiting for the kernel"
          : "";
    const isReading = session.isBusy && activity === "reading" && prefill[1] > 0;
    this.#spinner.hidden = !doing;
    setText(this.#doing, doing);
    this.#prefill.element.hidden = !isReading;
    this.#prefill.update(...prefill);
    const writing = session.isBusy && speed ? pace(speed) : "";
    setText(this.#detail, isReading ? prefill.map(number).join(" / ") : writing);
    this.#context.update(used, context);
    this.#context.element.classList.toggle("exo-full", used > NEARLY_FULL * context);
    setText(this.#used, `${used ? `${number(used)} / ` : ""}${number(context)} tokens`);
    const last = session.isBusy ? "" : (session.state.entries.at(-1)?.text ?? "");
    if (this.#wasBusy) setText(this.#announcer, last);
    else if (this.#announcer.textContent !== last) setText(this.#announcer, ""); // as after Undo or Clear
    this.#wasBusy = session.isBusy;
  }
}
