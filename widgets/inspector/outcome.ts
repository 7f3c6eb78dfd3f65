/** What the last action did: the memory, the next token before and after, and the Python for it. */

import { button, iconButton } from "../shared/controls";
import { type Child, h } from "../shared/dom";
import { copyIcon } from "../shared/icons";
import { amount, label, percent, size } from "./words";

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

export type Outcome =
  | { title: string; code: string; bytes: Sizes; next: Next }
  | { refusal: string; retry: object | null }
  | Record<never, never>;

export function outcomeParts(outcome: Outcome, withoutUndo: (action: object) => void): Child[] {
  if ("refusal" in outcome) {
    const { refusal, retry } = outcome;
    const again = retry && button("Do it without undo", () => withoutUndo(retry), "danger");
    return [h("div", { class: "exo-error", role: "alert" }, h("div", {}, refusal), again)];
  }
  if (!("title" in outcome)) return [];
  const { title, code, bytes, next } = outcome;
  const copy = iconButton(copyIcon, "Copy the Python", () => void copyText(listing));
  const listing = h("code", {}, code);
  const account = h(
    "div",
    {},
    h("div", { role: "status" }, h("strong", {}, title), h("div", { class: "exo-muted" }, memory(bytes))),
    h("div", { class: "exo-python", role: "group", "aria-label": "Python" }, listing, copy),
  );
  return [account, next.problem ? h("div", { class: "exo-muted" }, next.problem) : distribution(next)];
}

function memory({ before, after }: Sizes): string {
  if (before === null) return `The fork's size is ${size(after)}, counting any rows that it shares`;
  if (before === after) return "The cache's size is the same, counting its room to grow";
  const change = `${size(Math.abs(after - before))} ${after < before ? "smaller" : "larger"}`;
  return `The cache is ${change}, counting its room to grow and any rows that it shares`;
}

function distribution({ tokens, divergence = 0 }: Next): HTMLElement {
  const greatest = Math.max(...tokens.flatMap(({ before, after }) => [before, after]));
  const bar = (share: number, side: string) =>
    h("td", { class: `exo-${side}`, style: `--exo-share:${(100 * share) / greatest}%` }, percent(share));
  const rows = tokens.map(({ piece, before, after }) =>
    h("tr", {}, h("th", { scope: "row" }, label(piece)), bar(before, "before"), bar(after, "after")),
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
