/** Follows exo/api/events, tells whether what it last sent is still true, and reconnects. */

import { CURRENT, type Liveness, LOST, SILENCE_MS } from "../shared/liveness";
import type { Api, ApiError } from "./api";
import { Store } from "./store";
import type { Snapshot } from "./types";

const FIRST_PAUSE_MS = 500;
const LONGEST_PAUSE_MS = { shown: 5000, hidden: 60_000 };
const GRACE_MS = 1000;
const MISSING =
  "This server does not run exo-jupyter. Restart Jupyter if you have just installed it, and check `jupyter server extension list`.";
const BLOCKED = "The server answers, but its WebSocket does not. A proxy must let `exo/api/events` through.";
const CONNECTING: Liveness = { state: "updating", note: "Asking the Jupyter server…" };

export class Feed {
  readonly snapshot = new Store<Snapshot | null>(null);
  readonly liveness = new Store(CONNECTING);
  /** Whether the panel is in view. Only then does the server look at the hosts for it. */
  readonly isShown = new Store(false);
  private socket: WebSocket | null = null;
  /** With a socket it waits out the silence, and without one the pause before the next try. */
  private timer = 0;
  private pause = FIRST_PAUSE_MS;

  constructor(private readonly api: Api) {
    this.reconnect();
  }

  show(isShown: boolean): void {
    if (isShown === this.isShown.get()) return;
    this.isShown.set(isShown);
    if (isShown && this.liveness.get() === CURRENT) this.liveness.set(CONNECTING); // its hosts are old
    this.reconnect();
  }

  reconnect(): void {
    this.drop();
    const socket = (this.socket = this.api.events(this.isShown.get()));
    socket.onmessage = ({ data }: MessageEvent<string>) => {
      this.expectWord();
      if (data === "{}") return; // a heartbeat
      this.pause = FIRST_PAUSE_MS;
      this.snapshot.set(JSON.parse(data) as Snapshot);
      this.liveness.set(CURRENT);
    };
    socket.onclose = () => this.lose();
    this.expectWord();
  }

  /** Waits until the snapshot shows something, or until no more of them come. */
  until(isShown: (snapshot: Snapshot) => boolean, signal?: AbortSignal): Promise<void> {
    return new Promise((resolve) => {
      const check = () => {
        const snapshot = this.snapshot.get();
        const isLost = this.liveness.get().state === "disconnected";
        if (snapshot && !isLost && !signal?.aborted && !isShown(snapshot)) return;
        for (const stop of stops) stop();
        resolve();
      };
      const stops = [this.snapshot.subscribe(check), this.liveness.subscribe(check)];
      signal?.addEventListener("abort", check);
      check();
    });
  }

  private expectWord(): void {
    // A page that was blocked runs its timers before it reads the messages that came meanwhile.
    this.after(SILENCE_MS, () =>
      this.after(GRACE_MS, () => {
        this.api.hangUp();
        this.lose();
      }),
    );
  }

  private lose(): void {
    this.drop();
    if (this.liveness.get().state !== "disconnected") this.liveness.set(LOST);
    else if (this.isShown.get()) void this.explain();
    const longest = LONGEST_PAUSE_MS[this.isShown.get() ? "shown" : "hidden"];
    this.after(Math.min(this.pause, longest), () => this.reconnect());
    this.pause = Math.min(2 * this.pause, longest);
  }

  /** A browser does not tell why a WebSocket failed, but a plain request does. */
  private async explain(): Promise<void> {
    const note = await this.api.call("models?no_track_activity=1", { limitMs: SILENCE_MS }).then(
      // The server may only just have come back, so the next try goes first.
      () => new Promise<string>((resolve) => window.setTimeout(resolve, this.pause + GRACE_MS, BLOCKED)),
      (error: ApiError) => (error.status === 404 ? MISSING : error.isUnanswered ? LOST.note : error.message),
    );
    if (this.liveness.get().state === "disconnected") this.liveness.set({ state: "disconnected", note });
  }

  private drop(): void {
    const old = this.socket;
    this.socket = null;
    if (!old) return;
    old.onmessage = old.onclose = null;
    if (old.readyState !== old.CONNECTING) return old.close();
    // To close it before it has opened logs a warning. But a browser opens only one at a time to a server.
    old.onopen = () => old.close();
    window.setTimeout(() => old.close(), GRACE_MS);
  }

  private after(delayMs: number, run: () => void): void {
    window.clearTimeout(this.timer);
    this.timer = window.setTimeout(run, delayMs);
  }
}
