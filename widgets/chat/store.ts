/** What the page knows of one chat. It outlives its views, so a cell that is moved loses nothing. */

import type { AnyModel } from "@anywidget/types";
import { type Delta, type Excerpt, type State, applied } from "./state";

export class Store {
  state: State;
  /** The message that is not sent yet. */
  draft = "";
  showsTokens = false;
  #listeners = new Set<() => void>();
  #early = new Map<number, Delta>(); // a delta can overtake the whole state before it
  #wholeNumber: number;

  constructor(private readonly model: AnyModel) {
    this.state = this.#whole();
    this.#wholeNumber = this.state.number;
    model.on("change:_state", () => this.#take(this.#whole()));
    model.on("change:_milestone", () => this.#advance());
    model.on("msg:custom", ({ link, body }: { link: string; body: string }) => {
      if (link !== "news") return;
      const delta = JSON.parse(body) as Delta;
      this.#early.set(delta.number, delta);
      this.#advance();
    });
  }

  /** Whether the kernel is known to have sent a later state. */
  get lags(): boolean {
    return this.#early.size > 0 || this.state.number < (this.model.get("_milestone") as number);
  }

  listen(listener: () => void, signal: AbortSignal): void {
    this.#listeners.add(listener);
    signal.addEventListener("abort", () => this.#listeners.delete(listener));
  }

  /** Earlier entries change only with a whole state, so they fit unless one has come between. */
  prepend({ number, first, earlierTurns, entries }: Excerpt): void {
    const { state } = this;
    if (number < this.#wholeNumber || number > state.number || first + entries.length !== state.first) return;
    this.state = { ...state, first, earlierTurns, entries: entries.concat(state.entries) };
    this.#advance();
  }

  #whole(): State {
    return JSON.parse(this.model.get("_state") as string) as State;
  }

  #take(whole: State): void {
    const { number, first } = this.state;
    // Later deltas count on the entries that it has.
    const addsEntries = whole.first < first;
    if (whole.number === number ? addsEntries : whole.number > number) {
      this.state = whole;
      this.#wholeNumber = whole.number;
    }
    this.#advance();
  }

  #advance(): void {
    for (let next; (next = this.#early.get(this.state.number + 1)) && this.#fits(next);)
      this.state = applied(this.state, next);
    for (const number of this.#early.keys()) if (number <= this.state.number) this.#early.delete(number);
    for (const listener of this.#listeners) listener();
  }

  #fits({ keep }: Delta): boolean {
    return keep > this.state.first || this.state.first === 0;
  }
}
