/** The page's half of exo_jupyter/notebook/widgets/saved_widget.py: a static copy in the outputs after the widget. */

import type { AnyModel } from "@anywidget/types";

interface Mark {
  id: string;
  index: number;
  version: number;
}

interface Output {
  data: object;
  metadata: { exo_copy?: Mark };
}

/** As much of JupyterLab's notebook model as is needed. Other hosts have none. */
interface Outputs {
  length: number;
  get(index: number): Output;
  set(index: number, output: object): void;
}
interface Manager {
  context?: { model?: { cells?: Iterable<{ outputs?: Outputs }> } };
}

/**
 * Call it in `render`, once `el` has its content. It hides the copy, and keeps it current after a reload or a
 * move of the cell, when JupyterLab no longer follows the kernel's updates.
 */
export function keepCopy(model: AnyModel, el: HTMLElement): void {
  const copy = () => model.get("_copy") as { id: string; versions: number[] };
  const { id } = copy();
  const style = document.createElement("style");
  const name = `.${CSS.escape(id)}`;
  style.textContent = `${name}, .jp-OutputArea-child:has(> * > ${name}) { display: none !important }`;
  el.classList.add("exo-live");
  el.append(style);
  const places = () => placesOf(model.widget_manager as Manager, id);
  const askForStale = () => {
    const stale = places().filter(({ mark }) => mark.version < (copy().versions[mark.index] ?? 0));
    if (stale.length) model.send({ link: "copy", outputs: stale.map(({ mark }) => mark.index) });
  };
  model.on("msg:custom", ({ link, data, metadata }: Output & { link?: string }) => {
    const fresh = link === "copy" && metadata.exo_copy;
    if (!fresh) return;
    for (const { outputs, at, mark } of places())
      if (mark.index === fresh.index && mark.version < fresh.version)
        outputs.set(at, { output_type: "display_data", data, metadata });
  });
  model.on("change:_copy", askForStale);
  askForStale();
}

function placesOf(manager: Manager | undefined, id: string): { outputs: Outputs; at: number; mark: Mark }[] {
  const places = [];
  for (const { outputs } of manager?.context?.model?.cells ?? []) {
    for (let at = 0; outputs && at < outputs.length; at++) {
      const mark = outputs.get(at).metadata.exo_copy;
      if (mark?.id === id) places.push({ outputs, at, mark });
    }
  }
  return places;
}
