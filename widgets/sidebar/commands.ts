/** The palette's commands. Those for one model take its `name`, or else ask which. */

import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type ICommandPalette, InputDialog } from "@jupyterlab/apputils";
import type { Actions } from "./actions";
import type { Model } from "./types";

export function addCommands(
  app: JupyterFrontEnd,
  palette: ICommandPalette | null,
  actions: Actions,
  show: () => void,
): void {
  const add = (command: string, label: string, execute: (name: unknown) => unknown) => {
    app.commands.addCommand(command, { label, execute: ({ name }) => execute(name) });
    palette?.addItem({ command, category: "Exo" });
  };
  const addForModel = (command: string, title: string, act: (model: Model) => Promise<void>) =>
    add(command, `${title}…`, async (name) => {
      const model = await chooseModel(actions, title, name).catch((error) =>
        actions.failures.add(title.toLowerCase(), error),
      );
      if (model) await act(model);
    });

  add("exo:show", "Show the Exo Sidebar", show);
  add("exo:load", "Load a Model…", () => {
    show();
    actions.openForm();
  });
  addForModel("exo:insert-code", "Insert the Code for a Model", (model) => actions.insertCode(model));
  addForModel("exo:show-log", "Show a Model's Log", (model) => actions.showLog(model));
  addForModel("exo:restart", "Restart a Model", (model) => actions.restart(model));
  addForModel("exo:unload", "Unload a Model", (model) => actions.unload(model));
}

async function chooseModel(actions: Actions, title: string, name: unknown): Promise<Model | undefined> {
  const { models } = await actions.api.call<{ models: Model[] }>("models");
  if (!models.length) throw new Error("No model is loaded.");
  const items = models.map((model) => model.name);
  if (typeof name === "string" && !items.includes(name)) throw new Error(`No model named ${name} is loaded.`);
  const chosen =
    name ??
    (items.length === 1 ? items[0] : (await InputDialog.getItem({ title, label: "Model", items })).value);
  return models.find((model) => model.name === chosen);
}
