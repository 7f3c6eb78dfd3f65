/** What has gone wrong and was not dismissed: what the server keeps, and what only this browser knows. */

import { Notification } from "@jupyterlab/apputils";
import { ApiError, messageOf } from "./api";
import type { Feed } from "./feed";
import { Store } from "./store";
import type { Failure, LoadOptions } from "./types";

const UNANSWERED =
  "It may have been done all the same: the sidebar shows how things stand once it is connected.";

const MOST_OWN = 20;

export class Failures {
  /** The newest comes first. */
  readonly all = new Store<Failure[]>([]);
  /** Calls that were refused at once or got no answer, which the server keeps nothing of. */
  private own: Failure[] = [];

  /** The browser's storage has them under `key`, for its other tabs and for after a reload. */
  constructor(
    private readonly feed: Feed,
    private readonly key: string,
  ) {
    feed.snapshot.subscribe(() => this.merge());
    window.addEventListener("storage", (event) => event.key === key && this.read());
    this.read();
  }

  /** `what` completes "Cannot". `options` are those of a load, for Edit. */
  add(what: string, error: unknown, options: LoadOptions | null = null): void {
    const isUnanswered = error instanceof ApiError && error.isUnanswered;
    const title = isUnanswered ? `Asked to ${what}, and got no answer` : `Cannot ${what}`;
    const message = isUnanswered ? UNANSWERED : messageOf(error);
    const time = Date.now() / 1000;
    const id = `own-${Math.random().toString(36).slice(2)}`;
    this.write([...this.own, { id, title, message, time, options, isKept: false }].slice(-MOST_OWN));
  }

  /** For one that the server does not keep. */
  remove(id: string): void {
    this.write(this.own.filter((each) => each.id !== id));
  }

  private read(): void {
    try {
      this.own = [...(JSON.parse(localStorage.getItem(this.key) ?? "[]") as Failure[])];
    } catch {
      // Storage is forbidden, so they last only as long as the page.
    }
    this.merge();
  }

  private write(own: Failure[]): void {
    this.own = own;
    this.merge();
    try {
      localStorage.setItem(this.key, JSON.stringify(own));
    } catch {
      // As above, or it is full.
    }
  }

  private merge(): void {
    const kept = (this.feed.snapshot.get()?.failures ?? []).map((each) => ({
      ...each,
      title: `Cannot ${each.action} ${each.name}`,
      isKept: true,
    }));
    const all = [...kept, ...this.own].sort((a, b) => b.time - a.time);
    const ids = (failures: Failure[]) => failures.map(({ id }) => id).join();
    if (ids(all) !== ids(this.all.get())) this.all.set(all);
  }
}

/** Tells of what fails while the panel is out of view, in one notification that goes once it is seen. */
export function notifyWhileHidden(failures: Failures, feed: Feed, show: () => void): void {
  const seen = new Set<string>();
  let notification = "";
  let told: string[] = [];
  const review = () => {
    const failed = (feed.snapshot.get()?.models ?? []).filter(({ status }) => status === "failed");
    const all = [
      ...failures.all.get(),
      ...failed.map(({ id, name }) => ({ id, title: `${name} has failed` })),
    ];
    if (feed.isShown.get()) for (const { id } of all) seen.add(id);
    const unseen = all.filter(({ id }) => !seen.has(id));
    const [newest] = unseen;
    const hasNews = unseen.some(({ id }) => !told.includes(id));
    told = unseen.map(({ id }) => id);
    if (notification && (hasNews || !newest)) {
      Notification.dismiss(notification);
      notification = "";
    }
    if (!newest || !hasNews) return;
    const more = unseen.length > 1 ? `, and ${unseen.length - 1} more` : "";
    const actions = [{ label: "Show", callback: show }];
    notification = Notification.error(`Exo: ${newest.title}${more}`, { autoClose: false, actions });
  };
  for (const store of [failures.all, feed.snapshot, feed.isShown]) store.subscribe(review);
  review();
}
