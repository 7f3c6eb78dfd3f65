import { ILayoutRestorer, type JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { IDefaultFileBrowser } from "@jupyterlab/filebrowser";
import { INotebookTracker } from "@jupyterlab/notebook";
import "../shared/controls.css";
import { Actions } from "./actions";
import { Api } from "./api";
import { addCommands } from "./commands";
import { notifyWhileHidden } from "./failures";
import { Feed } from "./feed";
import { Notebooks } from "./notebooks";
import { Panel } from "./panel";
import "./style.css";
import "./cards.css";
import "./forms.css";

const plugin: JupyterFrontEndPlugin<void> = {
  id: "exo-jupyter:sidebar",
  description: "Shows and manages the models that run across MPI ranks.",
  autoStart: true,
  optional: [ICommandPalette, ILayoutRestorer, INotebookTracker, IDefaultFileBrowser],
  activate(
    app,
    palette: ICommandPalette | null,
    restorer: ILayoutRestorer | null,
    tracker: INotebookTracker | null,
    browser: IDefaultFileBrowser | null,
  ) {
    const api = new Api(app.serviceManager.serverSettings);
    const feed = new Feed(api);
    const actions = new Actions(api, feed, new Notebooks(app, tracker, browser));
    const panel = new Panel(actions);
    const show = () => app.shell.activateById(panel.id);
    app.shell.add(panel, "left", { rank: 250 });
    restorer?.add(panel, panel.id);
    addCommands(app, palette, actions, show);
    // Not before the layout is back, which may show the panel.
    void app.restored.then(() => notifyWhileHidden(actions.failures, feed, show));
  },
};

export default plugin;
