/**
 * Revives a widget whose module took more than 2 s to load, as it does on a busy page.
 *
 * anywidget then still renders it, but drops every message from the kernel for good. Its model is one of
 * ipywidgets', whose own handler works.
 */

import type { AnyModel } from "@anywidget/types";

type Handler = (message: object) => Promise<void>;

interface WidgetModel {
  _handle_comm_msg: Handler;
  comm?: { on_msg(handler: Handler): void };
}

interface Manager {
  get_model?(id: string): Promise<WidgetModel>;
}

/** Resolves to whether messages may have been lost. From then on, none is. */
export async function recoverLateStart(model: AnyModel, id: string): Promise<boolean> {
  const whole = await (model.widget_manager as unknown as Manager | undefined)?.get_model?.(id);
  if (!whole?.comm) return false;
  try {
    await whole._handle_comm_msg({ content: { data: {} } });
    return false;
  } catch {
    const inherited = Object.getPrototypeOf(Object.getPrototypeOf(whole)) as WidgetModel;
    whole.comm.on_msg(inherited._handle_comm_msg.bind(whole));
    return true;
  }
}
