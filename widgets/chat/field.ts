import { h } from "../shared/dom";

/** A text box that grows with its text. Enter submits it, and Shift+Enter starts a line. */
export class Field {
  readonly input: HTMLTextAreaElement;
  readonly element: HTMLElement;

  constructor(label: string, submit: () => void, escape?: () => void) {
    this.input = h("textarea", {
      class: "exo-field",
      rows: 1,
      dir: "auto",
      "aria-label": label,
      oninput: () => this.#fit(),
      onkeydown: (event) => {
        // Safari ends a composition before its Enter, which then has only this code to show for it.
        if (event.isComposing || event.keyCode === 229) return;
        if (event.key === "Enter" && !event.shiftKey) {
          event.preventDefault();
          submit();
        } else if (event.key === "Escape" && escape) {
          event.preventDefault();
          escape();
        }
      },
    });
    this.element = h("div", { class: "exo-grower" }, this.input);
  }

  get value(): string {
    return this.input.value;
  }

  set value(text: string) {
    this.input.value = text;
    this.#fit();
  }

  /** The style sheet lays an unseen copy of the text under the box. */
  #fit(): void {
    this.element.dataset["text"] = this.input.value;
  }
}
