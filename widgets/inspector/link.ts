/** A view's line to the kernel. Its other end is exo_jupyter/notebook/widgets/inspector/base.py. */

import type { AnyModel } from "@anywidget/types";
import { h, setText } from "../shared/dom";
import { watchKernel } from "../shared/kernel_end";

const PATIENCE_MS = 700;
const OFFLINE = "Its kernel has ended. Run the cell again.";

export class Link {
  /** Says what the kernel is doing, or that it has not yet heard the last request. */
  readonly activity = h("span", { class: "exo-activity exo-muted", role: "status" });
  private isUnheard = false;
  private isOffline = false;
  private timer = 0;

  constructor(
    private readonly model: AnyModel,
    readonly signal: AbortSignal,
  ) {
    const hello = () => model.send({ type: "hello" });
    const bye = () => model.send({ type: "bye" });
    this.listen("msg:custom", hello);
    this.watch(["working"], () => this.report());
    this.listen("change:heard", () => this.expect(false));
    window.addEventListener("pagehide", bye, { signal });
    signal.addEventListener("abort", bye);
    const unwatch = watchKernel(model, () => {
      this.isOffline = true;
      this.expect(false);
    });
    signal.addEventListener("abort", unwatch);
    hello();
  }

  get<Value>(trait: string): Value {
    return this.model.get(trait) as Value;
  }

  /** Runs `draw` now, and whenever one of the traits changes. */
  watch(traits: string[], draw: () => void): void {
    for (const trait of traits) this.listen(`change:${trait}`, draw);
    draw();
  }

  request(type: string, details: object = {}): void {
    if (this.isOffline) return;
    this.model.send({ type, ...details });
    this.expect(true);
  }

  private listen(event: string, listener: () => void): void {
    this.model.on(event, listener);
    this.signal.addEventListener("abort", () => this.model.off(event, listener));
  }

  private expect(answer: boolean): void {
    clearTimeout(this.timer);
    if (answer) this.timer = setTimeout(() => this.report(true), PATIENCE_MS);
    else this.report(false);
  }

  private report(isUnheard = this.isUnheard): void {
    this.isUnheard = isUnheard;
    const doing = isUnheard ? "Waiting for the running cell" : this.get<string>("working");
    setText(this.activity, this.isOffline ? OFFLINE : doing && `${doing}…`);
  }
}

/** A buffer need not be aligned, so it is copied. */
export function bufferOf(view: DataView): ArrayBuffer {
  return new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice().buffer;
}
