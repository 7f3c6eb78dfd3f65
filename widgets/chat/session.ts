/** One view's dealings with the Chat in the kernel: what it may do now, and the actions that do it. */

import type { Link } from "../shared/link";
import { stopRequest } from "../shared/server";
import type { Action, Asking, Excerpt, State } from "./state";
import type { Store } from "./store";

const LAG_MILLISECONDS = 300; // messages that have only overtaken each other are in order by then
const TITLES = { send: "Sending", again: "Asking again", branch: "Continuing from another token" };

export class Session {
  /** The action that would start a turn, until the kernel has taken or refused it. */
  waiting: Asking | null = null;
  #stopping = { turn: "", ticket: "" };
  #configuring = new Set<Promise<unknown>>();
  #ownChanges = new Map<number, number>(); // from one revision to the next
  #lag: number | undefined;

  constructor(
    readonly link: Link,
    readonly store: Store,
    private readonly changed: () => void,
  ) {
    store.listen(() => this.#follow(), link.signal);
    this.#mindLag();
  }

  get state(): State {
    return this.store.state;
  }

  get isBusy(): boolean {
    return this.link.isConnected && this.state.status.activity !== "idle";
  }

  /** Whether a turn can begin in place of another. */
  get canAskAgain(): boolean {
    return this.link.isUsable && !this.waiting;
  }

  get canSend(): boolean {
    return this.canAskAgain && !this.isBusy;
  }

  get isStopping(): boolean {
    return this.isBusy && this.#stopping.turn === this.state.status.turn;
  }

  /** The revision that is shown now, once the settings that were typed before have been applied to it. */
  async seen(): Promise<number> {
    let { revision } = this.state.status;
    await Promise.allSettled(this.#configuring);
    for (let next; (next = this.#ownChanges.get(revision)) !== undefined;) revision = next;
    return revision;
  }

  async call<Value = void>(action: Action, title = "", seen = this.seen()): Promise<Value> {
    return this.link.call<Value>({ ...action, revision: await seen }, title);
  }

  /** Resolves to the new turn's name, or to null if it was refused. */
  async ask(action: Asking, seen = this.seen()): Promise<string | null> {
    if (this.waiting) return null;
    this.waiting = action;
    this.changed();
    const turn = await this.call<string>(action, TITLES[action.kind], seen).catch(() => null);
    this.waiting = null;
    this.changed();
    return turn;
  }

  /** A refusal goes to the caller, who shows it at the field. */
  async configure(name: string, value: string): Promise<void> {
    const done = this.link
      .call<[number, number]>({ kind: "configure", name, value })
      .then(([before, after]) => {
        if (after !== before) this.#ownChanges.set(before, after);
      });
    this.#configuring.add(done);
    await done.finally(() => this.#configuring.delete(done));
  }

  async fetchEarlier(count: number): Promise<void> {
    const action = { kind: "earlier", before: this.state.first, count };
    const earlier = await this.link.call<Excerpt>(action, "Fetching earlier turns").catch(() => null);
    if (earlier) this.store.prepend(earlier);
  }

  stop(): void {
    if (!this.isBusy || this.isStopping) return;
    this.#stopping = { turn: this.state.status.turn, ticket: "" };
    if (!this.state.status.ticket) this.#stopInKernel(this.#stopping.turn);
    this.#stopAtServer();
    this.changed();
  }

  #follow(): void {
    this.#mindLag();
    this.#stopAtServer();
  }

  #mindLag(): void {
    this.link.setLagging(this.store.lags);
    if (this.store.lags) {
      this.#lag ??= setTimeout(() => this.link.catchUp(), LAG_MILLISECONDS);
    } else {
      clearTimeout(this.#lag);
      this.#lag = undefined;
    }
  }

  /** The kernel is deaf while a cell runs, and meanwhile a tool's result may start another request. */
  #stopAtServer(): void {
    const { turn, ticket } = this.state.status;
    if (!this.isStopping || !ticket || ticket === this.#stopping.ticket) return;
    this.#stopping.ticket = ticket;
    void stopRequest(ticket).then((isStopped) => isStopped || this.#stopInKernel(turn));
  }

  #stopInKernel(turn: string): void {
    this.link.call({ kind: "stop", turn }).catch(() => {
      this.#stopping = { turn: "", ticket: "" }; // so that it can be tried again
    });
  }
}
