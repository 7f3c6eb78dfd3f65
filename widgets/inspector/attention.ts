/** A trace's attention: all heads, and one in detail. */

import { h, setText } from "../shared/dom";
import type { Link } from "../shared/link";
import { bufferOf } from "./buffers";
import { leveller } from "./colours";
import { legend, navigator } from "./controls";
import type { Grid } from "./grid";
import { Heads, type Overview } from "./heads";
import { Heatmap } from "./heatmap";
import { drive } from "./input";
import { named, type Token } from "./tokens";
import { isolated, label, percent, whole } from "./words";

interface Detail {
  layer: number;
  head: number;
  first: number;
  weights: DataView;
}

export function attentionPanel(link: Link, overview: Overview, tokens: Token[]): HTMLElement {
  if (overview.problem) return h("div", { class: "exo-muted exo-empty" }, overview.problem);
  let asked = 0; // going back to a head that is still on its way must not count as that request
  const heads = new Heads(overview, link.signal, (layer, head) =>
    link.act({ type: "head", layer, head, number: asked++ }, "Fetching the head"),
  );
  const map = new Heatmap("Attention of the chosen head", link.signal);
  const [title, remark] = [h("strong"), h("span", { class: "exo-muted" })];
  drive(map);
  link.watch(["detail"], () => {
    const detail = link.get<Detail>("detail");
    const rows = overview.positions.length - detail.first;
    const cut = ` These are the last ${whole(rows)}; choose others with trace(positions=).`;
    setText(title, `Layer ${detail.layer}, head ${detail.head}`);
    setText(remark, `Each row is a token, and what it attends to.${detail.first ? cut : ""}`);
    map.show(gridOf(detail, overview.positions, tokens));
    heads.mark(detail.layer, detail.head);
  });
  const scale = h("span", { class: "exo-end exo-muted" }, legend("0", "1 (square root)"));
  const detail = h("div", { class: "exo-detail" }, map.element, navigator(map));
  return h(
    "div",
    {},
    h("div", { class: "exo-bar" }, title, remark, scale),
    h("div", { class: "exo-pair" }, heads.element, detail),
  );
}

function gridOf(detail: Detail, positions: number[], tokens: Token[]): Grid {
  const [weights, queries] = [new Float32Array(bufferOf(detail.weights)), positions.slice(detail.first)];
  const [level, columns] = [leveller([0, 1], Math.sqrt), tokens.length];
  const levels = new Uint8Array(weights.length);
  queries.forEach((query, row) => {
    for (let index = row * columns; index <= row * columns + query; index++)
      levels[index] = level(weights[index]!);
  });
  return {
    rows: queries.length,
    columns,
    levels,
    keepsPeaks: true,
    columnWidths: [0, 28],
    rowHeight: "square",
    rowLabel: (row) => rowLabel(tokens[queries[row]!]!),
    token: (position) => tokens[position],
    describe: ({ row, column }) => [
      column > queries[row]! ? "Masked" : percent(weights[row * columns + column]!),
      `from ${named(tokens[queries[row]!]!)} at ${whole(queries[row]!)}`,
      `to ${named(tokens[column]!)} at ${whole(column)}`,
    ],
  };
}

function rowLabel({ text, part, parts }: Token): string {
  return isolated(label(text.trim() || text)) + (parts > 1 ? ` ${part + 1}/${parts}` : "");
}
