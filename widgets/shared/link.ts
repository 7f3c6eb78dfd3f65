/**
 * One view's link to its widget in the kernel, exo_jupyter/notebook/widgets/live_widget.py.
 *
 * It knows whether the view is current, and carries its actions, each of which runs once.
 */

import type { AnyModel } from "@anywidget/types";
import { ENDED, KernelWatch } from "./kernel";
import { recoverLateStart } from "./late_start";
import { CURRENT, type Liveness } from "./liveness";

const PATIENCE_MS = 700;
const CATCHING_UP: Liveness = { state: "updating", note: "Catching up with the kernel." };
const LAGGING: Liveness = { state: "updating", note: "Catching up" };
const UNSENT = "The kernel cannot be reached.";

/** A model that a view could go on with. */
export interface Offer {
  name: string;
  id: string;
}

export interface Failure {
  id: string;
  title: string;
  message: string;
  log: string;
}

interface Call {
  request: { id: string; title: string; action: object };
  isHeard: boolean;
  isOverdue: boolean;
  result: Promise<unknown>;
  settle(answer: Answer): void;
}

type Answer = { value?: unknown; error?: string };
type Message =
  | { link: "heard"; id: string }
  | ({ link: "done"; id: string } & Answer)
  | { link: "caught up" }
  | { link: "anyone?" }
  | { link: "copy" }
  | { link: "news"; body: unknown };

export class Link {
  #listeners = new Set<() => void>();
  #calls = new Map<string, Call>();
  #watch: KernelWatch | null;
  #endings: number;
  #hasEnded = false;
  #wasConnected = true;
  #isBehind = false;
  #lags = false;

  /** `signal` ends it, and all that listens to it. */
  constructor(
    private readonly model: AnyModel,
    readonly signal: AbortSignal,
  ) {
    this.#watch = KernelWatch.of(model);
    this.#endings = this.#watch?.endings ?? 0;
    this.#watch?.listen(() => this.#followConnection(), signal);
    this.#listen("msg:custom", (message: Message) => this.#receive(message));
    for (const trait of ["_availability", "_subject", "_failures", "_working"])
      this.#listen(`change:${trait}`, () => this.#changed());
    const bye = () => this.isConnected && model.send({ link: "bye" });
    window.addEventListener("pagehide", bye, { signal });
    signal.addEventListener("abort", bye);
    model.send({ link: "hello" });
    void recoverLateStart(model, this.get("_id")).then((wasDeaf) => wasDeaf && this.catchUp());
  }

  /** The worst of how the connection, the model and the view's own subject stand. */
  get liveness(): Liveness {
    const subject = this.get<Liveness>("_subject");
    // Loading its model again would not bring back a subject that is gone, so that has its own remedy.
    const parts = [this.#connection, subject.state === "gone" ? subject : this.availability, subject];
    if (this.#lags) parts.push(LAGGING);
    const first = (state: Liveness["state"]) => parts.find((part) => part.state === state);
    const catchingUp = this.#isBehind ? CATCHING_UP : undefined;
    return first("disconnected") ?? catchingUp ?? first("gone") ?? first("updating") ?? CURRENT;
  }

  /** Of the model alone. */
  get availability(): Liveness & { offers: Offer[] } {
    return this.get("_availability");
  }

  /** Whether actions that need only the kernel can work. */
  get isConnected(): boolean {
    return this.#connection.state === "current";
  }

  /** Whether those that need the model can. */
  get isUsable(): boolean {
    return this.isConnected && !this.#isBehind && this.availability.state === "current";
  }

  get failures(): Failure[] {
    return this.get("_failures");
  }

  /** The titles of the actions that are under way, in this view or another. */
  get working(): string[] {
    const mine = [...this.#calls.values()].map(({ request }) => request.title);
    const all = [...mine, ...(this.isConnected ? this.get<string[]>("_working") : [])];
    return [...new Set(all)].filter(Boolean);
  }

  /** A kernel hears nothing while it runs a cell. */
  get isWaitingForCell(): boolean {
    const isUnheard = [...this.#calls.values()].some((call) => call.isOverdue && !call.isHeard);
    return this.isConnected && isUnheard && (this.#watch?.kernel.status ?? "busy") === "busy";
  }

  get<Value>(trait: string): Value {
    return this.model.get(trait) as Value;
  }

  /** Runs `draw` now, and whenever one of the traits changes. */
  watch(traits: string[], draw: () => void): void {
    for (const trait of traits) this.#listen(`change:${trait}`, draw);
    draw();
  }

  /** Runs `draw` now, and whenever any getter above may have changed. */
  onChange(draw: () => void): void {
    this.#listeners.add(draw);
    draw();
  }

  /**
   * Has the kernel do an action, which names the object and the state that the user saw. While an equal one is
   * under way, it is that one. The `title`, such as "Evicting 2 tokens", shows as progress in every view, and
   * heads the failure, which then stays. Without one, an error goes to the caller alone.
   */
  call<Value = void>(action: object, title = ""): Promise<Value> {
    const key = JSON.stringify(action);
    const same = [...this.#calls.values()].find(({ request }) => JSON.stringify(request.action) === key);
    if (same && title) return same.result as Promise<Value>;
    if (!this.isConnected) return Promise.reject(new Error(UNSENT));
    const request = { id: crypto.getRandomValues(new Uint32Array(3)).join("-"), title, action };
    let settle: Call["settle"] = () => undefined;
    const result = new Promise<Value>((resolve, reject) => {
      settle = ({ value, error }) => (error ? reject(new Error(error)) : resolve(value as Value));
    });
    const call = { request, isHeard: false, isOverdue: false, result, settle };
    this.#calls.set(request.id, call);
    setTimeout(() => {
      call.isOverdue = true;
      if (!call.isHeard) this.#changed();
    }, PATIENCE_MS);
    this.model.send({ link: "call", ...request });
    this.#changed();
    return result;
  }

  /** Like `call`, for a caller that needs only to know whether it worked. */
  act(action: object, title: string): Promise<boolean> {
    return this.call(action, title).then(
      () => true,
      () => false,
    );
  }

  dismiss(failure: Failure): void {
    this.model.send({ link: "dismiss", id: failure.id });
  }

  /** Says whether the view knows that it lacks some of the widget's news. */
  setLagging(lags: boolean): void {
    if (this.#lags !== (this.#lags = lags)) this.#changed();
  }

  /** After messages may have been lost: the view is "updating" until the kernel has sent everything again. */
  catchUp(): void {
    if (this.signal.aborted) return;
    this.#isBehind = true;
    for (const { request } of this.#calls.values()) this.model.send({ link: "call", ...request });
    this.model.send({ link: "catch up" });
    this.#changed();
  }

  get #connection(): Liveness {
    return this.#hasEnded ? ENDED : (this.#watch?.liveness ?? CURRENT);
  }

  #followConnection(): void {
    if (this.#watch?.endings !== this.#endings) this.#end();
    const isBack = this.isConnected && !this.#wasConnected;
    if (this.isConnected !== this.#wasConnected || !this.isConnected) {
      this.#wasConnected = this.isConnected;
      if (isBack) this.catchUp();
      if (isBack) void this.#checkKernel();
      this.#changed();
    }
  }

  /** The kernel may have been restarted while the page could not hear it. */
  async #checkKernel(): Promise<void> {
    const asked = this.#watch?.kernel.requestCommInfo({ target_name: "jupyter.widget" });
    const comms = (await asked?.catch(() => null))?.content.comms;
    if (comms && !(this.get<string>("_id") in comms)) this.#end();
  }

  #end(): void {
    this.#hasEnded = true;
    for (const call of this.#calls.values()) call.settle({ error: "The kernel ended before it did that." });
    this.#calls.clear();
    this.#changed();
  }

  #receive(message: Message): void {
    if (message.link === "news" || message.link === "copy") return;
    if (message.link === "anyone?") return this.model.send({ link: "hello" });
    if (message.link === "caught up") this.#isBehind = false;
    const call = "id" in message ? this.#calls.get(message.id) : undefined; // none if another view asked
    if (call) call.isHeard = true;
    if (call && message.link === "done") {
      this.#calls.delete(message.id);
      call.settle(message);
    }
    this.#changed();
  }

  #listen<Argument>(event: string, listener: (argument: Argument) => unknown): void {
    this.model.on(event, listener);
    this.signal.addEventListener("abort", () => this.model.off(event, listener));
  }

  #changed(): void {
    if (!this.signal.aborted) for (const listener of this.#listeners) listener();
  }
}
