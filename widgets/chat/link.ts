/** One view's link to the Chat in the kernel. */

import type { AnyModel } from "@anywidget/types";
import { watchKernel } from "../shared/kernel_end";
import { stopRequest } from "../shared/stop";
import { type Action, type Delta, type State, applied } from "./state";

const GAP_MILLISECONDS = 300; // a delta can overtake the whole state before it

type Message = { delta: string } | { id: string; value?: unknown; error?: string };

export class Link {
  state: State;
  /** The action that would start a turn, until the kernel has taken or refused it. */
  waiting: Action | null = null;
  isOffline = false;
  #stopping = { revision: -1, ticket: "" };
  #early = new Map<number, Delta>();
  #gap: number | undefined;
  #calls = new Map<string, { resolve(value: unknown): void; reject(error: Error): void }>();
  #unwatch: () => void;

  constructor(
    private readonly model: AnyModel,
    private readonly changed: () => void,
  ) {
    this.state = this.#whole();
    this.#unwatch = watchKernel(model, () => this.#goOffline());
    model.on("change:_state", () => this.#advance(this.#whole()));
    model.on("change:_is_inspecting", changed);
    model.on("msg:custom", (message: Message) => this.#receive(message));
    this.#tell({ kind: "sync" });
  }

  get isBusy(): boolean {
    return !this.isOffline && this.state.status.activity !== "idle";
  }

  get canAsk(): boolean {
    return !this.isOffline && !this.isBusy && !this.waiting;
  }

  get isStopping(): boolean {
    return this.isBusy && this.#stopping.revision === this.state.status.revision;
  }

  get isInspecting(): boolean {
    return this.model.get("_is_inspecting") as boolean;
  }

  /** The kernel answers only between cells. */
  call<Value = void>(action: Action): Promise<Value> {
    return new Promise((resolve, reject) => {
      if (this.isOffline) reject(new Error("The kernel that held this chat is gone."));
      else this.#calls.set(this.#tell(action), { resolve, reject });
    });
  }

  async ask(action: Action): Promise<void> {
    this.waiting = action;
    this.changed();
    try {
      await this.call(action);
    } finally {
      this.waiting = null;
      this.changed();
    }
  }

  stop(): void {
    this.#stopping = { revision: this.state.status.revision, ticket: "" };
    this.#tell({ kind: "stop" });
    this.#advance(this.state);
  }

  close(): void {
    clearTimeout(this.#gap);
    this.#unwatch();
  }

  #whole(): State {
    return JSON.parse(this.model.get("_state") as string) as State;
  }

  #tell(action: Action): string {
    const id = Math.random().toString(36).slice(2);
    this.model.send({ ...action, id, revision: this.state.status.revision });
    return id;
  }

  #receive(message: Message): void {
    if ("delta" in message) {
      const delta = JSON.parse(message.delta) as Delta;
      this.#early.set(delta.number, delta);
      return this.#advance(this.state);
    }
    const call = this.#calls.get(message.id); // none if another view asked
    this.#calls.delete(message.id);
    if (message.error) call?.reject(new Error(message.error));
    else call?.resolve(message.value);
  }

  #advance(from: State): void {
    let state = from.number > this.state.number ? from : this.state;
    for (let next; (next = this.#early.get(state.number + 1));) state = applied(state, next);
    for (const number of this.#early.keys()) if (number <= state.number) this.#early.delete(number);
    this.state = state;
    this.#mindGap();
    this.#stopAtServer();
    this.changed();
  }

  #mindGap(): void {
    if (this.#early.size) {
      this.#gap ??= setTimeout(() => this.#tell({ kind: "sync" }), GAP_MILLISECONDS);
    } else {
      clearTimeout(this.#gap);
      this.#gap = undefined;
    }
  }

  /** The kernel is deaf while a cell runs, and meanwhile a tool's result may start another request. */
  #stopAtServer(): void {
    const { ticket } = this.state.status;
    if (this.isStopping && ticket && ticket !== this.#stopping.ticket) {
      this.#stopping.ticket = ticket;
      void stopRequest(ticket);
    }
  }

  #goOffline(): void {
    this.isOffline = true;
    for (const call of this.#calls.values()) call.reject(new Error("The kernel ended before it did that."));
    this.#calls.clear();
    this.changed();
  }
}
