/** Puts code where the user can see it and run it. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";

export class Notebooks {
  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly tracker: INotebookTracker | null,
    private readonly browser: IDefaultFileBrowser | null,
  ) {}

  /** Into the notebook that was used last, which is brought to the front, or else into a new one. */
  async insert(code: string): Promise<void> {
    const panel = this.tracker?.currentWidget;
    await panel?.context.ready;
    if (panel && takesPython(panel)) this.addCell(panel, code);
    else await this.create(code);
  }

  /** The active cell takes it if that is an empty code cell, and otherwise a new one below. */
  private addCell(panel: NotebookPanel, code: string): void {
    const notebook = panel.content;
    const active = notebook.activeCell?.model;
    if (active?.type === "code" && ["", code].includes(active.sharedModel.getSource().trim())) {
      active.sharedModel.setSource(code);
    } else {
      const below = notebook.activeCellIndex + 1;
      notebook.model?.sharedModel.insertCell(below, { ...codeCell(code), metadata: { trusted: true } });
      notebook.activeCellIndex = below;
    }
    notebook.deselectAll();
    this.app.shell.activateById(panel.id);
    panel.activate();
    void notebook.scrollToItem(notebook.activeCellIndex);
  }

  /** The file has the code before it is opened, since Notebook 7 opens it in another tab of the browser. */
  private async create(code: string): Promise<void> {
    const { contents, kernelspecs } = this.app.serviceManager;
    await kernelspecs.ready;
    const { default: usual = "", kernelspecs: all = {} } = kernelspecs.specs ?? {};
    const kernel = [all[usual], ...Object.values(all)].find((each) => each?.language === "python");
    const metadata = kernel && {
      kernelspec: { name: kernel.name, display_name: kernel.display_name, language: kernel.language },
    };
    const { path } = await contents.newUntitled({ path: this.browser?.model.path, type: "notebook" });
    const cell = { ...codeCell(code), id: "exo", metadata: {}, outputs: [], execution_count: null };
    const content = { nbformat: 4, nbformat_minor: 5, metadata: metadata ?? {}, cells: [cell] };
    await contents.save(path, { type: "notebook", format: "json", content });
    await this.app.commands.execute("docmanager:open", { path });
  }
}

function codeCell(source: string) {
  return { cell_type: "code", source };
}

function takesPython({ model, context }: NotebookPanel): boolean {
  const isWritable = model?.readOnly === false && context.contentsModel?.writable !== false;
  return isWritable && ["", "python"].includes(model.defaultKernelLanguage ?? "");
}
