/** Watches the page's connection to a kernel, of which anywidget tells nothing, and mends it. */

import type { AnyModel } from "@anywidget/types";
import { CURRENT, HEARTBEAT_MS, LOST, type Liveness, SILENCE_MS } from "./liveness";

interface Signal<Value = unknown> {
  connect(slot: (sender: unknown, value: Value) => void): void;
}

/** JupyterLab's connection. Other hosts have none. */
export interface Kernel {
  id: string;
  status: string;
  connectionStatus: string;
  isDisposed: boolean;
  serverSettings: { baseUrl: string; token: string };
  statusChanged: Signal;
  connectionStatusChanged: Signal;
  disposed: Signal;
  anyMessage: Signal<{ direction: "send" | "recv" }>;
  reconnect(): Promise<void>;
  requestCommInfo(filter: object): Promise<{ content: { comms?: object } }>;
}

/** What the server knows of a kernel. */
interface Report {
  last_activity: string;
  execution_state: string;
}

export const ENDED: Liveness = { state: "disconnected", note: "Its kernel has ended. Run the cell again." };
const REFUSED: Liveness = {
  state: "disconnected",
  note: "The Jupyter server refuses this page, so this may be out of date. Reload it to log in again.",
};
const ENDINGS = ["restarting", "autorestarting", "terminating", "dead"];

/**
 * A kernel that runs a cell answers nothing, and a heartbeat of its own would keep it from ever being culled as
 * idle. So this asks the server, and compares what that has heard from the kernel with what the page has.
 */
export class KernelWatch {
  /** Counts the kernel's ends. A view that began before the last one is dead for good. */
  endings = 0;
  #listeners = new Set<() => void>();
  #trouble: Liveness | null = null;
  #isDeaf = false;
  #isPolling = false;
  #heard = 0; // messages
  #isOwedAnswer = false;
  #last = { activity: "", heard: -1, wasSuspect: false, mendedAt: "" };

  constructor(readonly kernel: Kernel) {
    // A shutdown may dispose of the connection before any such status has come.
    kernel.disposed.connect(() => this.#end());
    kernel.statusChanged.connect(() => ENDINGS.includes(kernel.status) && this.#end());
    kernel.connectionStatusChanged.connect(() => this.#tell());
    kernel.anyMessage.connect((_, { direction }) => this.#note(direction));
  }

  /** Each widget is a module of its own, so they find the one watch of their kernel on the window. */
  static of(model: AnyModel): KernelWatch | null {
    const kernel = (model.widget_manager as { kernel?: Kernel | null } | undefined)?.kernel;
    if (!kernel?.anyMessage) return null;
    const page = window as { exoKernelWatches?: WeakMap<Kernel, KernelWatch> };
    const watches = (page.exoKernelWatches ??= new WeakMap());
    if (!watches.has(kernel)) watches.set(kernel, new KernelWatch(kernel));
    return watches.get(kernel) ?? null;
  }

  get liveness(): Liveness {
    return this.#trouble ?? (this.#isDeaf || this.kernel.connectionStatus !== "connected" ? LOST : CURRENT);
  }

  /** The server is asked only while someone listens. */
  listen(listener: () => void, signal: AbortSignal): void {
    this.#listeners.add(listener);
    signal.addEventListener("abort", () => this.#listeners.delete(listener));
    if (!this.#isPolling) void this.#poll();
  }

  #note(direction: "send" | "recv"): void {
    this.#isOwedAnswer = direction === "send";
    if (direction === "send") return;
    this.#heard++;
    if (this.#isDeaf) {
      this.#isDeaf = false;
      this.#tell();
    }
  }

  async #poll(): Promise<void> {
    this.#isPolling = true;
    while (this.#listeners.size && !this.kernel.isDisposed) {
      await new Promise((resolve) => setTimeout(resolve, HEARTBEAT_MS));
      if (document.hidden || this.kernel.isDisposed) continue;
      const heard = this.#heard;
      const report = await this.#ask();
      if (report) this.#compare(report, heard);
      this.#tell();
    }
    this.#isPolling = false;
  }

  async #ask(): Promise<Report | null> {
    const { baseUrl, token } = this.kernel.serverSettings;
    try {
      const response = await fetch(`${baseUrl}api/kernels/${this.kernel.id}?no_track_activity=1`, {
        cache: "no-store",
        headers: token ? { Authorization: `token ${token}` } : {},
        signal: AbortSignal.timeout(SILENCE_MS),
      });
      const report = response.ok ? ((await response.json()) as Report) : null;
      this.#trouble = report
        ? null
        : response.status === 404
          ? ENDED
          : response.status < 500
            ? REFUSED
            : LOST;
      return report;
    } catch {
      this.#trouble = LOST;
      return null;
    }
  }

  /** `heard` is as it was when the report was asked for. A message may be on its way, so it takes two. */
  #compare(report: Report, heard: number): void {
    const { kernel } = this;
    const { activity, wasSuspect, mendedAt } = this.#last;
    const isIdle = report.execution_state === "idle";
    const hasSpoken = report.last_activity !== activity;
    const isSilent = this.#heard === this.#last.heard;
    // The server can take a kernel for idle that is not, so one new socket has to do until it speaks.
    const isIgnored = this.#isOwedAnswer && isIdle && (this.#isDeaf || activity !== mendedAt);
    const isClosed = kernel.connectionStatus !== "connected";
    const isBroken = wasSuspect && (isClosed || isSilent);
    this.#last = {
      activity: report.last_activity,
      heard,
      wasSuspect: !isBroken && (isClosed || (isSilent && (isIgnored || hasSpoken))),
      mendedAt: isBroken ? report.last_activity : mendedAt,
    };
    if (isBroken) {
      // JupyterLab never notices a socket that hangs, and gives up on one that has been refused seven times.
      this.#isDeaf = true;
      kernel.reconnect().catch(() => undefined); // the next report shows that
    } else if (hasSpoken && isIdle && !isClosed) {
      // The answer comes after all that the kernel has sent, and does not count as activity.
      kernel.requestCommInfo({ target_name: "none" }).catch(() => undefined);
    }
  }

  #end(): void {
    this.endings++;
    this.#tell();
  }

  #tell(): void {
    for (const listener of [...this.#listeners]) listener();
  }
}
