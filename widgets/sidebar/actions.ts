/**
 * What the sidebar's buttons and the palette's commands do. An action names the load that the user saw,
 * asks first if it would lose something, and is not begun again while it is under way.
 */

import { type Api, ApiError, type CallOptions, LONG_LIMIT_MS, modelPath } from "./api";
import { confirmCancelMap, confirmRemoveHost, confirmReplace, confirmUnload } from "./dialogs";
import { Failures } from "./failures";
import type { Feed } from "./feed";
import { showLog } from "./log";
import type { Notebooks } from "./notebooks";
import { Store, useStore } from "./store";
import type { Failure, LoadOptions, Model, NewHost, Request, Snapshot } from "./types";

/** What every part of a model's card is given. */
export interface ModelProps {
  model: Model;
  actions: Actions;
}

type Verb = "load" | "unload" | "restart" | "insert" | "clear" | "cancel" | "check" | "remove" | "dismiss";

export interface Doing {
  verb: Verb;
  /** The id of the load, request, host or failure that it is done to. For a load, the name. */
  object: string;
}

export function useIsDoing(actions: Actions, verb: Verb, object: string): boolean {
  return useStore(actions.doing).some((each) => each.verb === verb && each.object === object);
}

export class Actions {
  readonly failures: Failures;
  /** What this page has asked for, until the snapshot shows it. */
  readonly doing = new Store<Doing[]>([]);
  /** What the form for a load starts with, while it is open. */
  readonly form = new Store<LoadOptions | null>(null);

  constructor(
    readonly api: Api,
    readonly feed: Feed,
    private readonly notebooks: Notebooks,
  ) {
    this.failures = new Failures(feed, `exo-jupyter:failures:${api.url}`);
  }

  openForm(options: LoadOptions = { source: "" }): void {
    this.form.set(options);
  }

  /** `name` is what the server will call it. If `holder` has that name, the user is asked first. */
  async load(options: LoadOptions, name: string, holder?: Model): Promise<void> {
    if (holder && !(await confirmReplace(holder))) return;
    this.form.set(null);
    const known = new Set(this.feed.snapshot.get()?.models.map(({ id }) => id));
    const isListed = ({ models }: Snapshot) =>
      models.some((model) =>
        model.name === name ? model.status === "loading" : !options.name && !known.has(model.id),
      );
    const body = { ...options, replace: holder?.id };
    const explain = (error: unknown) => {
      const other = this.feed.snapshot.get()?.models.findLast((model) => model.name === name);
      if (!(error instanceof ApiError && error.code === "name_in_use" && other && !holder))
        return this.failures.add(`load ${name}`, error, options);
      this.openForm(options); // which is where a refusal leaves the user
      void this.load(options, name, other);
    };
    await this.alone({ verb: "load", object: name }, () =>
      this.begin("models", { method: "POST", body }, isListed, explain),
    );
  }

  /** Also cancels a load. */
  async unload(model: Model): Promise<void> {
    if ((model.status === "ready" || model.status === "restarting") && !(await confirmUnload(model))) return;
    const path = modelPath(model) + (model.status === "loading" ? "&loading=1" : "");
    await this.change(model, "unload", path, "DELETE", ({ action }) => action === "unloading");
  }

  restart(model: Model): Promise<void> {
    const hasBegun = ({ action, restarts }: Model) => action === "restarting" || restarts > model.restarts;
    return this.change(model, "restart", modelPath(model, "restart"), "POST", hasBegun);
  }

  async cancel(request: Request): Promise<void> {
    const { ticket } = request;
    if (request.kind === "map" && !(await confirmCancelMap(request))) return;
    await this.attempt({ verb: "cancel", object: ticket }, "cancel the request", async () => {
      await this.api.call(`requests/${encodeURIComponent(ticket)}`, { method: "DELETE" });
      await this.feed.until(
        ({ models }) => !models.some(({ running }) => running.some((each) => each.ticket === ticket)),
      );
    });
  }

  clearPrefixes(model: Model): Promise<void> {
    return this.attempt({ verb: "clear", object: model.id }, `clear the prefixes of ${model.name}`, () =>
      this.api.call(modelPath(model, "prefixes"), { method: "DELETE" }),
    );
  }

  /** It throws, since its form shows a refusal beside the fields. */
  async addHost(body: NewHost): Promise<void> {
    await this.api.call("hosts", { method: "POST", body });
  }

  /** Without a host, it checks all. */
  checkHost(host = ""): Promise<void> {
    const [path, method] = host ? [`hosts/${encodeURIComponent(host)}/check`, "POST" as const] : ["hosts"];
    return this.attempt({ verb: "check", object: host }, `check ${host || "the hosts"}`, () =>
      this.api.call(path, { method, limitMs: LONG_LIMIT_MS }),
    );
  }

  async removeHost(host: string): Promise<void> {
    if (!(await confirmRemoveHost(host))) return;
    await this.attempt({ verb: "remove", object: host }, `remove ${host}`, () =>
      this.api.call(`hosts/${encodeURIComponent(host)}`, { method: "DELETE" }),
    );
  }

  async dismiss({ id, isKept }: Failure): Promise<void> {
    if (!isKept) return this.failures.remove(id);
    await this.attempt({ verb: "dismiss", object: id }, "dismiss the failure", async () => {
      await this.api.call(`failures/${encodeURIComponent(id)}`, { method: "DELETE" });
      await this.feed.until(({ failures }) => !failures.some((each) => each.id === id));
    });
  }

  showLog(model: Model, rank?: number): Promise<void> {
    return showLog(this, {
      title: `Log of ${model.name}`,
      path: modelPath(model, "log"),
      load: model.id,
      rank,
    });
  }

  showFailureLog({ id, title }: Failure): Promise<void> {
    return showLog(this, { title, path: `failures/${encodeURIComponent(id)}/log` });
  }

  insertCode(model: Model): Promise<void> {
    return this.attempt(
      { verb: "insert", object: model.id },
      `insert the code for ${model.name}`,
      async () => {
        const { code } = await this.api.call<{ code: string }>(modelPath(model, "code"));
        await this.notebooks.insert(code);
      },
    );
  }

  insertHint(code: string): Promise<void> {
    return this.attempt({ verb: "insert", object: code }, "insert the code", () =>
      this.notebooks.insert(code),
    );
  }

  private change(
    { id, name }: Model,
    verb: Verb,
    path: string,
    method: CallOptions["method"],
    hasBegun: (now: Model) => boolean,
  ): Promise<void> {
    const isShown = ({ models }: Snapshot) => models.every((now) => now.id !== id || hasBegun(now));
    const explain = (error: unknown) => this.failures.add(`${verb} ${name}`, error);
    return this.alone({ verb, object: id }, () => this.begin(path, { method }, isShown, explain));
  }

  /**
   * For what may take hours. It returns once the snapshot shows the action, since from then on the server
   * reports its progress and keeps its failure, whatever becomes of this page or of the call.
   */
  private async begin(
    path: string,
    options: CallOptions,
    isShown: (snapshot: Snapshot) => boolean,
    explain: (error: unknown) => void,
  ): Promise<void> {
    let wasShown = false;
    const calling = new AbortController();
    this.api
      .call(path, options)
      .catch((error: ApiError) => {
        const isKnown = error.failure || (error.isUnanswered && wasShown);
        if (!isKnown && error.code !== "load_cancelled" && error.code !== "load_superseded") explain(error);
      })
      .finally(() => calling.abort());
    await this.feed.until((snapshot) => (wasShown = isShown(snapshot)), calling.signal);
  }

  /** `what` completes "Cannot". */
  private attempt(doing: Doing, what: string, action: () => Promise<unknown>): Promise<void> {
    return this.alone(doing, () => action().catch((error) => this.failures.add(what, error)));
  }

  private async alone(doing: Doing, action: () => Promise<unknown>): Promise<void> {
    if (this.doing.get().some(({ verb, object }) => verb === doing.verb && object === doing.object)) return;
    this.doing.set([...this.doing.get(), doing]);
    try {
      await action();
    } finally {
      this.doing.set(this.doing.get().filter((each) => each !== doing));
    }
  }
}
