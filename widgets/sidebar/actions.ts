/** What the sidebar's buttons and the palette's commands do. Whatever goes wrong becomes a notice. */

import { Dialog, showDialog } from "@jupyterlab/apputils";
import type { INotebookTracker } from "@jupyterlab/notebook";
import { type Api, ApiError, messageOf, modelPath } from "./api";
import { showLog } from "./log";
import { Store } from "./store";
import type { LoadOptions, Model } from "./types";

export interface Notice {
  title: string;
  message: string;
  remedies?: { label: string; run: () => void }[];
}

/** What every part of a model's card is given. */
export interface ModelProps {
  model: Model;
  actions: Actions;
}

export class Actions {
  readonly notice = new Store<Notice | null>(null);
  /** What the form for a load starts with, while it is open. */
  readonly draft = new Store<LoadOptions | null>(null);
  /** The loads that this page has asked for and that have not ended, by the model's name. */
  private readonly loads = new Map<string, AbortController>();

  constructor(
    readonly api: Api,
    private readonly notebooks: INotebookTracker | null,
  ) {}

  openForm(options: LoadOptions = { source: "" }): void {
    this.notice.set(null);
    this.draft.set(options);
  }

  /** `name` is what the server will call it. */
  async load(options: LoadOptions, name: string): Promise<void> {
    const waiting = new AbortController();
    this.loads.set(name, waiting);
    this.notice.set(null);
    try {
      await this.api.call("models", { method: "POST", body: options, signal: waiting.signal });
    } catch (error) {
      if (!waiting.signal.aborted) this.notice.set(this.loadNotice(error, options, name));
    } finally {
      if (this.loads.get(name) === waiting) this.loads.delete(name);
    }
  }

  /** Also cancels a load. It asks first if there is something to lose. */
  async unload({ name, status }: Model): Promise<void> {
    if ((status === "ready" || status === "restarting") && !(await confirmUnload(name))) return;
    this.loads.get(name)?.abort();
    await this.attempt(`Cannot unload ${name}`, () => this.api.call(modelPath(name), { method: "DELETE" }));
  }

  restart({ name }: Model): Promise<void> {
    const path = modelPath(name, "restart");
    return this.attempt(`Cannot restart ${name}`, () => this.api.call(path, { method: "POST" }));
  }

  cancel(ticket: string): Promise<void> {
    const path = `requests/${encodeURIComponent(ticket)}`;
    return this.attempt("Cannot cancel the request", () => this.api.call(path, { method: "DELETE" }));
  }

  clearPrefixes({ name }: Model): Promise<void> {
    const path = modelPath(name, "prefixes");
    return this.attempt("Cannot clear the prefixes", () => this.api.call(path, { method: "DELETE" }));
  }

  checkHosts(): Promise<void> {
    return this.attempt("Cannot check the hosts", () => this.api.call("hosts"));
  }

  showLog({ name }: Pick<Model, "name">, rank?: number): Promise<void> {
    return showLog(this.api, name, rank);
  }

  /** Into the active cell if that is an empty code cell, and otherwise below it. */
  insertCode({ name }: Model): Promise<void> {
    return this.attempt(`Cannot insert the code for ${name}`, async () => {
      const { code } = await this.api.call<{ code: string }>(modelPath(name, "code"));
      const notebook = this.notebooks?.currentWidget?.content;
      if (!notebook?.model) throw new Error("Open a notebook first.");
      const active = notebook.activeCell?.model;
      if (active?.type === "code" && !active.sharedModel.getSource().trim()) {
        active.sharedModel.setSource(code);
      } else {
        const below = notebook.activeCellIndex + 1;
        notebook.model.sharedModel.insertCell(below, {
          cell_type: "code",
          source: code,
          metadata: { trusted: true },
        });
        notebook.activeCellIndex = below;
      }
      notebook.deselectAll();
      this.notebooks?.currentWidget?.activate();
      await notebook.scrollToItem(notebook.activeCellIndex);
    });
  }

  async attempt(title: string, action: () => Promise<unknown>): Promise<void> {
    this.notice.set(null);
    try {
      await action();
    } catch (error) {
      this.notice.set({ title, message: messageOf(error) });
    }
  }

  private loadNotice(error: unknown, options: LoadOptions, name: string): Notice {
    const edit = { label: "Edit", run: () => this.openForm(options) };
    const notice = { title: `Cannot load ${name}`, message: messageOf(error), remedies: [edit] };
    switch (error instanceof ApiError && error.status) {
      case 409:
        return {
          ...notice,
          message:
            "A model with this name is running with other options. Choose another name, or replace it for every kernel. Its caches and requests then end, once the new one is ready.",
          remedies: [
            { label: "Replace", run: () => void this.load({ ...options, replace: true }, name) },
            edit,
          ],
        };
      case 422:
        return { ...notice, remedies: [edit, { label: "Show log", run: () => void this.showLog({ name }) }] };
      case 0:
      case 502:
      case 504: // a proxy may give up on a long download
        return {
          title: `Stopped waiting for ${name}`,
          message: `${notice.message} If it is listed, it is still loading.`,
        };
      default:
        return notice;
    }
  }
}

async function confirmUnload(name: string): Promise<boolean> {
  const { button } = await showDialog({
    title: `Unload ${name}?`,
    body: "Its ranks stop. Its requests end and its caches are lost, in every kernel.",
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: "Unload" })],
  });
  return button.accept;
}
