import { icon, iconButton, once } from "../shared/controls";
import { h, setText } from "../shared/dom";
import { inspectorIcon, redoIcon, settingsIcon, trashIcon, undoIcon } from "../shared/icons";
import type { Session } from "./session";
import { Settings } from "./settings";

const DOING = { undo: "Undoing", redo: "Redoing", clear: "Clearing" };

/** The model's name and the controls for the whole conversation, with the panels that they open. */
export class Toolbar {
  readonly element: HTMLElement;
  #name = h("b");
  #switch = h("input", { type: "checkbox", role: "switch" });
  #cache = h("button", {
    type: "button",
    class: "exo-button",
    title: "Inspect this conversation's KV cache",
  });
  #undo = iconButton(undoIcon, "Undo", this.#reverting("undo"));
  #redo = iconButton(redoIcon, "Redo", this.#reverting("redo"));
  #clear = iconButton(trashIcon, "Clear", this.#reverting("clear"));
  #gear = iconButton(settingsIcon, "Settings", () => this.#toggleSettings());
  #settings: Settings;
  #legend = h(
    "div",
    { class: "exo-legend" },
    h("span", {}, "Click a token for its alternatives."),
    h("span", {}, "likely", h("span", { class: "exo-scale" }), "unlikely"),
  );

  constructor(
    private readonly session: Session,
    indicator: HTMLElement,
    changed: () => void,
  ) {
    this.#settings = new Settings(session);
    this.#switch.checked = session.store.showsTokens;
    this.#switch.onchange = () => {
      session.store.showsTokens = this.#switch.checked;
      changed();
    };
    this.#gear.setAttribute("aria-expanded", "false");
    this.#cache.setAttribute("aria-label", "Cache");
    this.#cache.append(icon(inspectorIcon), h("span", {}, "Cache"));
    this.#cache.onclick = once(() => {
      const open = !this.#isInspecting;
      void session.link.act({ kind: "inspect", open }, open ? "Opening the cache" : "Closing the cache");
    });
    const title = "Colour the tokens by their probability";
    const probabilities = h("label", { class: "exo-switch", title }, this.#switch, "Probabilities");
    const controls = h(
      "div",
      {},
      probabilities,
      this.#cache,
      this.#undo,
      this.#redo,
      this.#clear,
      this.#gear,
    );
    const bar = h("div", { class: "exo-toolbar" }, h("span", {}, this.#name, indicator), controls);
    this.element = h("div", {}, bar, this.#settings.element, this.#legend);
  }

  get showsTokens(): boolean {
    return this.#switch.checked;
  }

  update(): void {
    const { state, link } = this.session;
    const isEmpty = !state.entries.length;
    setText(this.#name, state.status.model);
    this.#name.title = state.status.model;
    this.#cache.setAttribute("aria-pressed", `${this.#isInspecting}`);
    this.#cache.disabled = this.#isInspecting ? !link.isConnected : isEmpty || !link.isUsable;
    this.#undo.disabled = !link.isConnected || !state.status.canUndo;
    this.#redo.disabled = !link.isConnected || !state.status.canRedo;
    this.#clear.disabled = !link.isConnected || isEmpty;
    this.#legend.hidden = !this.showsTokens;
    this.#settings.update();
  }

  get #isInspecting(): boolean {
    return this.session.link.get("_is_inspecting");
  }

  /** The link shows a failure. */
  #reverting(kind: keyof typeof DOING): (event: MouseEvent) => void {
    return once(() => void this.session.call({ kind }, DOING[kind]).catch(() => undefined));
  }

  #toggleSettings(): void {
    const isHidden = this.#settings.element.toggleAttribute("hidden");
    this.#gear.setAttribute("aria-expanded", `${!isHidden}`);
  }
}
