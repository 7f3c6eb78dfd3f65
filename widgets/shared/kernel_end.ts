/** Tells a widget that its kernel has ended, which anywidget does not. */

import type { AnyModel } from "@anywidget/types";

interface Signal {
  connect(slot: () => void): void;
  disconnect(slot: () => void): void;
}

/** JupyterLab's. Other hosts have none. */
interface Kernel {
  status: string;
  isDisposed: boolean;
  statusChanged: Signal;
  disposed: Signal;
}

const ENDED = ["restarting", "autorestarting", "terminating", "dead"];

/** Returns a function that ends the watch. */
export function watchKernel(model: AnyModel, ended: () => void): () => void {
  const kernel = (model.widget_manager as { kernel?: Kernel | null } | undefined)?.kernel;
  // A shutdown may dispose of the connection before any such status has come.
  const signals = kernel ? [kernel.statusChanged, kernel.disposed] : [];
  const check = () => kernel && (kernel.isDisposed || ENDED.includes(kernel.status)) && ended();
  for (const signal of signals) signal.connect(check);
  return () => signals.forEach((signal) => signal.disconnect(check));
}
