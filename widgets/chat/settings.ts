/** The chat's options. Each is sent when its field is left, and the kernel checks it. */

import { h, setText } from "../shared/dom";
import type { Session } from "./session";

type Control = HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement;

const NUMBERS = [
  ["temperature", "Temperature", "default", "0 always takes the likeliest token"],
  ["top_p", "Top p", "default", "Sample among the likeliest tokens that add up to this probability"],
  ["top_k", "Top k", "default", "Sample among this many of the likeliest tokens"],
  ["min_p", "Min p", "default", "Drop tokens below this share of the likeliest one's probability"],
  ["repetition_penalty", "Repetition penalty", "default", "Above 1, discourages tokens that have occurred"],
  ["max_tokens", "Max tokens", "no limit", "The longest reply"],
  ["seed", "Seed", "random", "The same seed gives the same reply"],
] as const;
const THINKING = { "": "default", True: "on", False: "off" };

interface Setting {
  name: string;
  label: string;
  control: Control;
  error: HTMLElement;
  known?: string;
}

export class Settings {
  readonly element = h("div", {
    class: "exo-settings",
    role: "group",
    "aria-label": "Settings",
    hidden: true,
  });
  #own = h("p", { class: "exo-muted" });
  #settings: Setting[] = [];

  constructor(private readonly session: Session) {
    for (const [name, label, placeholder, title] of NUMBERS)
      this.#add(name, label, h("input", { inputmode: "decimal", autocomplete: "off", placeholder, title }));
    const options = Object.entries(THINKING).map(([value, text]) => h("option", { value }, text));
    this.#add("thinking", "Thinking", h("select", {}, ...options));
    this.#add("system", "System prompt", h("textarea", { rows: 2, dir: "auto", placeholder: "default" }));
    this.element.append(...this.#settings.map(({ error }) => error), this.#own);
  }

  /** A field follows the kernel's changes, and otherwise keeps what was typed. */
  update(): void {
    const { settings, system, ownOptions } = this.session.state.status;
    for (const setting of this.#settings) {
      const value = settings[setting.name] ?? system;
      if (value !== setting.known) {
        setting.control.value = setting.known = value;
        mark(setting, "");
      }
      setting.control.disabled = !this.session.link.isConnected;
    }
    this.#own.hidden = !ownOptions.length;
    setText(
      this.#own,
      `The last question came with its own ${ownOptions.join(", ")}, which Regenerate keeps.`,
    );
  }

  #add(name: string, label: string, control: Control): void {
    const setting = {
      name,
      label,
      control,
      error: h("div", { class: "exo-error", role: "alert", hidden: true }),
    };
    control.className = "exo-field";
    control.setAttribute("aria-label", label);
    control.addEventListener("change", () => void this.#commit(setting));
    this.element.append(h("label", {}, h("span", {}, label), control));
    this.#settings.push(setting);
  }

  async #commit(setting: Setting): Promise<void> {
    try {
      await this.session.configure(setting.name, setting.control.value);
      mark(setting, "");
    } catch (error) {
      const { message } = error as Error;
      const rest = message.startsWith(`${setting.name} `)
        ? message.slice(setting.name.length)
        : `: ${message}`;
      mark(setting, `${setting.label}${rest} It stays as it was.`);
    }
  }
}

function mark({ control, error }: Setting, problem: string): void {
  if (problem) control.setAttribute("aria-invalid", "true");
  else control.removeAttribute("aria-invalid");
  setText(error, problem);
  error.hidden = !problem;
}
