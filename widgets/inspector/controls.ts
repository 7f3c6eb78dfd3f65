/** The controls around a heat map. */

import { button, iconButton } from "../shared/controls";
import { fill, h } from "../shared/dom";
import { fitIcon, zoomInIcon, zoomOutIcon } from "./icons";
import { GRADIENT } from "./colours";
import type { Heatmap } from "./heatmap";
import { drag } from "./input";

export class Choice<Value extends string> {
  readonly element: HTMLElement;
  private readonly buttons = new Map<Value, HTMLButtonElement>();

  constructor(label: string, names: Record<Value, string>, choose: (value: Value) => void) {
    for (const [value, name] of Object.entries(names) as [Value, string][])
      this.buttons.set(
        value,
        button(name, ({ currentTarget }) => isEnabled(currentTarget as HTMLElement) && choose(value)),
      );
    this.element = h(
      "div",
      { class: "exo-choice", role: "group", "aria-label": label },
      ...this.buttons.values(),
    );
  }

  /** `shown` is what the view has now, and `awaited` what it has been asked for. */
  show(shown: Value | undefined, awaited = shown): void {
    for (const [value, each] of this.buttons) {
      each.setAttribute("aria-pressed", `${value === shown}`);
      each.classList.toggle("exo-awaited", value === awaited && value !== shown);
    }
  }

  enable(isUsable: boolean): void {
    for (const each of this.buttons.values()) enable(each, isUsable);
  }
}

export function menu(label: string, choose: (value: string) => void): HTMLSelectElement {
  const select = h("select", { class: "exo-field", "aria-label": label, title: label });
  select.addEventListener("change", () => choose(select.value));
  return select;
}

/** Leaves an open menu alone if its options stay. */
export function offer(select: HTMLSelectElement, options: [string, string][], chosen: string): void {
  if (select.length !== options.length)
    fill(select, ...options.map(([value, name]) => h("option", { value }, name)));
  if (select.value !== chosen) select.value = chosen;
}

export function legend(low: string, high: string): HTMLElement {
  const ramp = h("span", { class: "exo-ramp", style: `background:${GRADIENT}` });
  const attributes = {
    class: "exo-legend",
    role: "img",
    "aria-label": `Colour scale from ${low} to ${high}`,
  };
  return h("span", attributes, low, ramp, high);
}

/** A scroll bar, and buttons that zoom, after anything that is to share their row. */
export function navigator(map: Heatmap, ...others: HTMLElement[]): HTMLElement {
  const { across } = map;
  const thumb = h("div");
  const track = h("div", { class: "exo-track", "aria-hidden": "true", title: "Drag to pan" }, thumb);
  track.addEventListener("pointerdown", (event) => {
    const box = track.getBoundingClientRect();
    const cellAt = (now: PointerEvent) => ((now.clientX - box.left) / box.width) * across.count;
    const grip = event.target === thumb ? cellAt(event) - across.start : across.span / 2;
    const move = (now: PointerEvent) => map.pan(across.pixelOf(cellAt(now) - grip));
    move(event);
    drag(event, move);
  });
  const zooms = [
    [zoomOutIcon, "Zoom out", 0.5],
    [zoomInIcon, "Zoom in", 2],
    [fitIcon, "Show all", 1e-9],
  ] as const;
  const buttons = zooms.map(([source, label, factor]) => iconButton(source, label, () => map.zoom(factor)));
  map.onDraw.push(() => {
    const share = Math.min(1, across.span / across.count);
    const place = across.showsAll ? 0 : across.start / (across.count - across.span);
    const width = `max(20px, ${100 * share}%)`;
    Object.assign(thumb.style, { width, marginLeft: `calc((100% - ${width}) * ${place})` });
    track.style.visibility = across.showsAll ? "hidden" : "";
    zooms.forEach(([, , factor], index) => enable(buttons[index]!, across.canZoom(factor)));
  });
  return h("div", { class: "exo-navigator" }, ...others, track, ...buttons);
}

/** A button that is `disabled` loses the focus, and the keyboard its place. */
export function enable(control: HTMLElement, isUsable: boolean): void {
  if (isEnabled(control) !== isUsable) control.setAttribute("aria-disabled", `${!isUsable}`);
}

export function isEnabled(control: HTMLElement): boolean {
  return control.getAttribute("aria-disabled") !== "true";
}

export function alertOf(): { element: HTMLElement; say: (text: string) => void } {
  const element = h("div", { class: "exo-error", role: "alert", hidden: true });
  return { element, say: (text) => Object.assign(element, { hidden: !text, textContent: text }) };
}
