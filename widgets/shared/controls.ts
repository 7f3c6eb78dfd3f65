/** Controls that look like JupyterLab's. They belong inside an element with the class `exo`. */

import "./controls.css";
import { type Child, h } from "./dom";

/** `source` is one of icons.ts. The icon takes the colour of the text around it. */
export function icon(source: string): HTMLElement {
  const element = h("span", { class: "exo-icon", "aria-hidden": "true" });
  element.innerHTML = source
    .replace(/ class="[^"]*"/g, "")
    .replace(/(fill|stroke)="#\w+"/g, '$1="currentColor"');
  return element;
}

/** `label` is both its accessible name and its tooltip. */
export function iconButton(
  source: string,
  label: string,
  onclick: (event: MouseEvent) => void,
): HTMLButtonElement {
  return h(
    "button",
    { type: "button", class: "exo-icon-button", title: label, "aria-label": label, onclick },
    icon(source),
  );
}

export function button(
  content: Child | Child[],
  onclick: (event: MouseEvent) => void,
  kind: "plain" | "primary" | "danger" = "plain",
): HTMLButtonElement {
  return h("button", { type: "button", class: `exo-button exo-${kind}`, onclick }, ...[content].flat());
}

/**
 * For a click that changes something. It ignores the second click of a double-click, also where that lands on
 * another control, which has moved under the pointer.
 */
export function once<Click extends { detail: number }>(
  onclick: (event: Click) => void,
): (event: Click) => void {
  return (event) => {
    if (event.detail <= 1) onclick(event);
  };
}
