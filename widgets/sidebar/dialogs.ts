/** The dialogs that ask before something is lost. */

import { Dialog } from "@jupyterlab/apputils";
import { counted } from "../shared/format";
import type { Model, Request } from "./types";

/** Gives whether it was accepted. */
export async function openDialog(options: Partial<Dialog.IOptions<unknown>>): Promise<boolean> {
  const dialog = new Dialog(options);
  // The double-click that opened it must neither answer it nor close it.
  const ignore = (event: MouseEvent) => {
    if (event.detail < 2 || (event.target as Element).closest("[role=log]")) return;
    event.stopImmediatePropagation();
    event.preventDefault();
  };
  dialog.node.addEventListener("mousedown", ignore, true);
  dialog.node.addEventListener("click", ignore, true);
  return (await dialog.launch()).button.accept;
}

export function confirmUnload(model: Model): Promise<boolean> {
  return confirm(`Unload ${model.name}?`, `It stops for every kernel. ${losses(model)}`, "Unload");
}

export function confirmReplace(model: Model): Promise<boolean> {
  const body =
    model.status === "loading"
      ? "Another model is being loaded under this name. That load is given up."
      : `Another model has this name. It stops for every kernel once the new one is ready. ${losses(model)}`;
  return confirm(`Replace ${model.name}?`, body, "Replace");
}

export function confirmCancelMap({ owner, done, total }: Request): Promise<boolean> {
  const finished = total ? `${done} of its ${counted(total, "answer")}` : counted(done, "answer");
  const body = `${owner} has ${finished}. It keeps those, and gets an error for the rest.`;
  return confirm("Cancel this map?", body, "Cancel the map", "Let it run");
}

export function confirmRemoveHost(host: string): Promise<boolean> {
  const body = "Its saved settings are lost. Models that use it keep running.";
  return confirm(`Remove ${host}?`, body, "Remove");
}

function confirm(title: string, body: string, accept: string, decline = "Cancel"): Promise<boolean> {
  const buttons = [Dialog.cancelButton({ label: decline }), Dialog.warnButton({ label: accept })];
  return openDialog({ title, body: body, buttons, defaultButton: 0 });
}

function losses({ running, more_running, held_caches }: Model): string {
  const requests = running.length + more_running;
  const owners = [...new Set(running.map(({ owner }) => owner))].filter(Boolean).join(", ");
  const lost = [
    requests && `ends ${counted(requests, "request")}`,
    held_caches && `loses ${counted(held_caches, "held cache")}`,
  ].filter(Boolean);
  if (!lost.length) return "It has no request and holds no cache just now.";
  return `That ${lost.join(" and ")}.${owners && ` It is working for ${owners}.`}`;
}
