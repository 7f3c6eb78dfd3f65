/**
 * A model's Markdown, as elements that can neither run nor fetch anything.
 *
 * The parser has no rule for HTML or images, which so stay the text that the model wrote. A link must be
 * http, https or mailto, and its tooltip is its address.
 */

import MarkdownIt, { type Token } from "markdown-it";
import { h } from "../shared/dom";
import { copyButton } from "./copy";
import { directionOf } from "../shared/direction";
import { blockRule, inlineRule } from "./maths";
import type { Parts } from "./parts";

const BLOCKS = "p, li, blockquote, table, th, td, h1, h2, h3, h4, h5, h6";
const parser = new MarkdownIt({ html: false, breaks: true }).disable(["image", "reference"]);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);
parser.inline.ruler.before("escape", "formula", inlineRule);
parser.block.ruler.after("fence", "formula", blockRule, { alt: ["paragraph"] });
parser.inline.ruler.before("link", "picture", (state, silent) => {
  if (!state.src.startsWith("![", state.pos)) return false;
  if (!silent) state.pending += "![";
  state.pos += 2;
  return true;
});
parser.renderer.rules["formula"] = (tokens, index) => {
  const { content, info, markup } = tokens[index] as Token;
  const { escapeHtml } = parser.utils;
  return `<span data-formula="${escapeHtml(content)}" data-mode="${info}"><code>${escapeHtml(markup)}</code></span>`;
};

/** Later text can change what earlier text means, so all is parsed again; but only changed blocks are drawn. */
export class Markdown {
  readonly element = h("div", { class: "exo-markdown" });
  #text = "";
  #sources: string[] = [];

  constructor(private readonly parts: Parts) {}

  update(text: string): void {
    if (text === this.#text) return;
    this.#text = text;
    const lines = text.split(/\r\n?|\n/);
    const blocks = topLevel(parser.parse(text, {}));
    const sources = blocks.map((block) => lines.slice(...(block[0]?.map ?? [])).join("\n"));
    blocks.forEach((block, index) => {
      const old = this.element.children[index];
      if (!old) this.element.append(drawn(block, this.parts));
      else if (sources[index] !== this.#sources[index]) old.replaceWith(drawn(block, this.parts));
    });
    while (this.element.children.length > blocks.length) this.element.lastElementChild?.remove();
    this.#sources = sources;
  }
}

export function asCode(text: string, language: string): string {
  const fence = "`".repeat(
    (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2) + 1,
  );
  return `${fence}${language}\n${text}\n${fence}`;
}

function topLevel(tokens: Token[]): Token[][] {
  const blocks: Token[][] = [];
  for (const token of tokens) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1)?.push(token);
  }
  return blocks;
}

/** Formulas and code show their source until the part that dresses them has come. */
function drawn(block: Token[], parts: Parts): HTMLElement {
  const element = h("div");
  element.innerHTML = parser.renderer.render(block, parser.options, {});
  for (const link of element.querySelectorAll("a"))
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  for (const each of element.querySelectorAll<HTMLElement>(BLOCKS)) each.dir = directionOf(prose(each));
  for (const code of element.querySelectorAll("pre > code")) frame(code, parts);
  for (const formula of element.querySelectorAll<HTMLElement>("[data-formula]"))
    parts.use("typeset", ({ typeset }) => {
      const html = typeset(formula.dataset["formula"] ?? "", formula.dataset["mode"] === "display");
      if (html) formula.innerHTML = html;
    });
  return element;
}

/** A block's words, without the code and the formulas, which have no say in its direction. */
function prose(node: Node): string {
  if (node.nodeType === Node.TEXT_NODE) return node.textContent ?? "";
  return node.nodeName === "CODE" ? " " : [...node.childNodes].map(prose).join("");
}

function frame(code: Element, parts: Parts): void {
  const language = code.className.replace(/^language-/, "");
  code.removeAttribute("class");
  if (language)
    parts.use("highlight", ({ highlight }) => {
      const html = highlight(code.textContent, language);
      if (html) code.innerHTML = html;
    });
  const copy = copyButton("Copy the code", () => code.textContent.replace(/\n$/, ""));
  const box = h(
    "div",
    { class: "exo-code" },
    h("div", { class: "exo-code-bar" }, h("span", {}, language), copy),
  );
  const pre = code.parentElement as HTMLElement;
  pre.replaceWith(box);
  box.append(pre);
}
