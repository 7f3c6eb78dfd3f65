/** The inspector of a trace. */

import { h } from "../shared/dom";
import { counted } from "../shared/format";
import { indicator, notices } from "../shared/notices";
import { attentionPanel } from "./attention";
import { Choice } from "./controls";
import type { Overview } from "./heads";
import { LensPanel } from "./lens";
import { tokensOf } from "./tokens";
import type { TraceLink } from "./trace_link";

const PANELS = { attention: "Attention", lens: "Logit lens" };

export function traceParts(link: TraceLink, root: HTMLElement): HTMLElement[] {
  const overview = link.get<Overview>("overview");
  const tokens = tokensOf(overview);
  const [attention, lens] = [attentionPanel(link, overview, tokens), new LensPanel(link, tokens)];
  const choice = new Choice("View", PANELS, show);
  function show(panel: keyof typeof PANELS): void {
    choice.show(panel);
    attention.hidden = panel !== "attention";
    lens.setOpen(panel === "lens");
  }
  show(overview.problem ? "lens" : "attention");
  const heads = overview.problem
    ? []
    : [`${counted(overview.shape[0], "layer")} of ${counted(overview.shape[1], "head")}`];
  const details = [counted(tokens.length, "token"), ...heads].join(" · ");
  const facts = h(
    "span",
    { class: "exo-facts" },
    h("strong", {}, "Trace"),
    h("span", { class: "exo-muted" }, details),
  );
  const end = h("span", { class: "exo-end" }, choice.element);
  return [
    h("div", { class: "exo-heading" }, facts, indicator(link, root), end),
    notices(link),
    h("div", { class: "exo-known" }, attention, lens.element),
  ];
}
