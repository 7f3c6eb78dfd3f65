/** What the last action did: the memory, the next token before and after, and the Python for it. */

import { button, iconButton, once } from "../shared/controls";
import { type Child, h } from "../shared/dom";
import { copyIcon } from "../shared/icons";
import { amount, isolated, label, percent, size } from "./words";

interface Next {
  tokens: { piece: string; before: number; after: number }[];
  divergence?: number;
  problem?: string;
}

/** Of the cache, with the rows that it shares. A fork has no size before. */
interface Sizes {
  before: number | null;
  after: number;
}

interface Done {
  title: string;
  /** Empty while no variable holds what it needs. */
  code: string;
  is_nameless: boolean;
  /** The variable that the cache was put in for the code's sake, if it was. */
  named: string;
  is_undo: boolean;
  bytes: Sizes;
  next: Next;
}

export type Outcome = Done | Record<never, never>;

/** `name` has the cache put in a variable. */
export function outcomeParts(outcome: Outcome, name: () => void): Child[] {
  if (!("title" in outcome)) return [];
  const { title, next } = outcome;
  const account = h(
    "div",
    {},
    h("div", { role: "status" }, h("strong", {}, title), h("div", { class: "exo-muted" }, memory(outcome))),
    ...python(outcome, name),
  );
  return [account, next.problem ? unpredicted(next.problem) : distribution(next)];
}

function python({ code, is_nameless, named }: Done, name: () => void): Child[] {
  const remark = (...parts: Child[]) => h("div", { class: "exo-remark exo-muted" }, ...parts);
  if (is_nameless)
    return [
      remark("No variable holds this cache now.", button("Put it in one, and show the Python", once(name))),
    ];
  if (!code) return [];
  const listing = h("code", {}, code);
  const copy = iconButton(copyIcon, "Copy the Python", () => void copyText(listing));
  return [
    h("div", { class: "exo-python", role: "group", "aria-label": "Python" }, listing, copy),
    named && code.includes(named) && remark(`This cache is now in the variable ${named}.`),
  ];
}

function memory({ bytes: { before, after }, is_undo }: Done): string {
  if (before === null) return `The fork's size is ${size(after)}, counting any rows that it shares`;
  if (is_undo) return `The cache is back to ${size(after)}, counting its room to grow`;
  if (before === after) return "The cache's size is the same, counting its room to grow";
  const change = `${size(Math.abs(after - before))} ${after < before ? "smaller" : "larger"}`;
  return `The cache is ${change}, counting its room to grow and any rows that it shares`;
}

function unpredicted(why: string): HTMLElement {
  const title = h("strong", {}, "The next token cannot be compared");
  return h("div", {}, title, h("div", { class: "exo-unpredicted exo-muted", tabindex: 0 }, why));
}

function distribution({ tokens, divergence = 0 }: Next): HTMLElement {
  const greatest = Math.max(...tokens.flatMap(({ before, after }) => [before, after]));
  const bar = (share: number, side: string) =>
    h("td", { class: `exo-${side}`, style: `--exo-share:${(100 * share) / greatest}%` }, percent(share));
  const rows = tokens.map(({ piece, before, after }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, isolated(label(piece))),
      bar(before, "before"),
      bar(after, "after"),
    ),
  );
  return h(
    "table",
    { class: "exo-next", "aria-label": "Next token, before and after" },
    h("caption", {}, `KL divergence: ${amount(divergence)} nats`),
    h(
      "thead",
      {},
      h("tr", {}, ...["Next token", "Before", "After"].map((name) => h("th", { scope: "col" }, name))),
    ),
    h("tbody", {}, ...rows),
  );
}

/** A page that is not secure has no clipboard, so the text is also selected. */
async function copyText(element: HTMLElement): Promise<void> {
  getSelection()?.selectAllChildren(element);
  await navigator.clipboard?.writeText(element.textContent ?? "");
}
