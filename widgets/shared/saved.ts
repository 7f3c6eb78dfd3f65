/** The page's half of exo_jupyter/notebook/widgets/saved_widget.py: a static copy in the output after the widget. */

import type { AnyModel } from "@anywidget/types";

interface Copy {
  id: string;
  data: Record<string, string>;
}

/** As much of JupyterLab's notebook model as is needed. Other hosts have none. */
interface Outputs {
  length: number;
  get(index: number): { data: Record<string, unknown>; metadata: Record<string, unknown> };
  set(index: number, output: object): void;
}
interface Manager {
  context?: { model?: { cells?: Iterable<{ outputs?: Outputs }> } };
}

/** Call it in `render`, once `el` has its content. It hides the copy, and keeps it current after a reload. */
export function keepCopy(model: AnyModel, el: HTMLElement): void {
  const copy = () => model.get("_copy") as Copy;
  const style = document.createElement("style");
  const name = `.${CSS.escape(copy().id)}`;
  style.textContent = `${name}, .jp-OutputArea-child:has(${name}) { display: none !important }`;
  el.classList.add("exo-live");
  el.append(style);
  const write = () => writeCopy(model.widget_manager as Manager, copy());
  model.on("change:_copy", write);
  write();
}

function writeCopy(manager: Manager | undefined, { id, data }: Copy): void {
  for (const { outputs } of manager?.context?.model?.cells ?? []) {
    for (let index = 0; outputs && index < outputs.length; index++) {
      const output = outputs.get(index);
      if (output.metadata["exo_copy"] === id && output.data["text/html"] !== data["text/html"])
        outputs.set(index, { output_type: "display_data", data, metadata: { exo_copy: id } });
    }
  }
}
