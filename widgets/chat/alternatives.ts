/** The tokens that the model might have written at one place. */

import { once } from "../shared/controls";
import { type Child, fill, h } from "../shared/dom";
import { counted } from "../shared/format";
import type { Services, TokenPlace } from "./rows";
import type { Choice, Choices } from "./state";
import { percent, spelt } from "./tokens";

const MARGIN = 4;
const SLOW_MILLISECONDS = 250;

export class Alternatives {
  readonly element = h("div", {
    class: "exo-alternatives",
    role: "dialog",
    "aria-label": "Alternatives",
    tabindex: -1,
    hidden: true,
    onkeydown: (event) => this.#key(event),
    onfocusout: (event) => {
      if (!this.#isFilling && !this.element.contains(event.relatedTarget as Node | null)) this.close();
    },
  });
  #place: TokenPlace | null = null;
  #revision = Infinity;
  #isFilling = false;

  constructor(private readonly services: Services) {}

  async open(place: TokenPlace): Promise<void> {
    const { session } = this.services;
    if (place.element !== this.#place?.element) this.close();
    this.#place = place;
    this.#revision = Infinity;
    place.element.setAttribute("aria-expanded", "true");
    const show = (...content: Child[]) => this.#place === place && this.#show(place.element, content);
    const slow = setTimeout(() => show(note("Finding the alternatives…")), SLOW_MILLISECONDS);
    try {
      const { entry, position } = place;
      const seen = session.seen();
      const found = await session.call<Choices>({ kind: "alternatives", entry, position }, "", seen);
      if (this.#place === place) this.#revision = await seen;
      const choose = (token: number) =>
        void this.services.ask({ kind: "branch", entry, position, token }, seen);
      const rows = found.choices.map((each) => this.#row(each, found.refusal, choose));
      show(this.#members(place, found), this.#heading(place, found), ...rows);
      this.update();
    } catch (error) {
      show(note((error as Error).message));
    } finally {
      clearTimeout(slow);
    }
  }

  /** What it offers belongs to one state of the conversation. */
  update(): void {
    const anchor = this.#place?.element;
    if (anchor && (!anchor.isConnected || this.services.session.state.status.revision > this.#revision))
      this.close();
  }

  close(): void {
    this.#place?.element.removeAttribute("aria-expanded");
    this.#place = null;
    this.element.hidden = true;
  }

  #heading({ turn }: TokenPlace, { refusal }: Choices): HTMLElement {
    if (refusal) return note(refusal);
    const { entries, earlierTurns } = this.services.session.state;
    const later = earlierTurns + entries.filter(({ role }) => role === "user").length - 1 - turn;
    const warning = later > 0 && h("b", {}, `This drops ${counted(later, "later turn")}. `);
    return note(warning, "Continue from here with");
  }

  #members(place: TokenPlace, { members }: Choices): HTMLElement | null {
    if (members.length < 2) return null;
    const tabs = members.map(({ position, label, probability }) =>
      h(
        "button",
        {
          type: "button",
          "aria-pressed": `${position === place.position}`,
          onclick: () => void this.open({ ...place, position }),
        },
        h("code", {}, spelt(label)),
        " ",
        percent(probability),
      ),
    );
    const title = `${members.length} tokens share ${place.element.textContent.trim()}`;
    return h("div", { class: "exo-members", role: "group", "aria-label": title }, note(title), ...tabs);
  }

  #row(choice: Choice, refusal: string, choose: (token: number) => void): HTMLElement {
    const { token, label, probability, isChosen, ends } = choice;
    const name = ends ? "End the answer" : spelt(label);
    const why = refusal || choice.refusal;
    const row = h(
      "button",
      {
        type: "button",
        "aria-label": `${name} ${percent(probability)}`,
        "aria-current": isChosen && "true",
        "aria-disabled": Boolean(why) && "true",
        title: why || undefined,
        onclick: once(() => {
          if (why) return;
          this.close();
          choose(token);
        }),
      },
      h(ends ? "em" : "code", { dir: "auto" }, name),
      h("span", {}, percent(probability)),
    );
    row.style.setProperty("--exo-share", `${(probability ?? 0) * 100}%`);
    return row;
  }

  /** Below the token, or above it where the widget ends. */
  #show(anchor: HTMLElement, content: Child[]): void {
    const { element } = this;
    this.#isFilling = true;
    fill(element, ...content);
    this.#isFilling = false;
    element.hidden = false;
    const frame = (element.offsetParent ?? element).getBoundingClientRect();
    const token = anchor.getClientRects()[0] ?? frame;
    const below = token.bottom - frame.top + MARGIN;
    const above = token.top - frame.top - MARGIN - element.offsetHeight;
    const lowest = frame.height - element.offsetHeight - MARGIN;
    const left = Math.min(token.left - frame.left, frame.width - element.offsetWidth - MARGIN);
    element.style.left = `${Math.max(MARGIN, left)}px`;
    element.style.top = `${below <= lowest ? below : above >= 0 ? above : Math.max(0, lowest)}px`;
    const first = element.querySelector<HTMLElement>("[aria-current]") ?? element.querySelector("button");
    (first ?? element).focus({ preventScroll: true });
  }

  #key(event: KeyboardEvent): void {
    const rows = [...this.element.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) rows.at((rows.indexOf(event.target as HTMLButtonElement) + step) % rows.length)?.focus();
    else if (event.key === "Escape")
      this.#place?.element.focus(); // which closes it
    else return;
    event.preventDefault();
  }
}

function note(...text: Child[]): HTMLElement {
  return h("p", { class: "exo-muted" }, ...text);
}
