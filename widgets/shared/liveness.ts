/** Whether what a view shows is true now. The chat, the inspector and the sidebar all say it in this way. */

import "./liveness.css";

export interface Liveness {
  /** "gone": its model is, or the cache that it shows. */
  state: "current" | "updating" | "disconnected" | "gone";
  /** Why it is not current, with the remedy if the user has to do something. */
  note: string;
}

export const CURRENT: Liveness = { state: "current", note: "" };
export const LOST: Liveness = {
  state: "disconnected",
  note: "The Jupyter server does not answer, so this may be out of date. It reconnects by itself.",
};

export const LABELS: Record<Liveness["state"], string> = {
  current: "Live",
  updating: "Updating",
  disconnected: "Disconnected",
  gone: "Gone",
};

/** A view hears from the server this often. With the silence that it then allows, a drop shows in 11 s. */
export const HEARTBEAT_MS = 3000;
export const SILENCE_MS = 8000;
