/** The chat widget. The kernel's Chat holds the conversation; a view only shows it and asks for changes. */

import type { AnyModel, AnyWidget } from "@anywidget/types";
import { h } from "../shared/dom";
import { Link, type Offer } from "../shared/link";
import { indicator, notices } from "../shared/notices";
import { keepCopy } from "../shared/saved";
import { Alternatives } from "./alternatives";
import { Composer } from "./composer";
import { Parts } from "./parts";
import type { Services } from "./rows";
import { Session } from "./session";
import type { Asking } from "./state";
import { StatusBar } from "./statusbar";
import { Store } from "./store";
import { Toolbar } from "./toolbar";
import { Transcript } from "./transcript";
import "./frame.css";
import "./messages.css";
import "./markdown.css";

class ChatView {
  readonly element = h("section", {
    class: "exo exo-chat",
    "aria-label": "Chat",
    tabindex: -1,
    "data-lm-suppress-shortcuts": true,
    onkeydown: (event) => this.#routeKey(event),
  });
  #session: Session;
  #toolbar: Toolbar;
  #transcript: Transcript;
  #composer: Composer;
  #alternatives: Alternatives;
  #statusBar = new StatusBar();
  #frame = 0;

  constructor(model: AnyModel, store: Store, signal: AbortSignal) {
    const link = new Link(model, signal);
    const session = (this.#session = new Session(link, store, this.#update));
    const services: Services = {
      session,
      parts: new Parts(link),
      ask: (action, seen) => this.#ask(action, seen),
      giveBack: (text) => this.#composer.giveBack(text),
      openToken: (place) => void this.#alternatives.open(place),
    };
    this.#toolbar = new Toolbar(session, indicator(link, this.element), this.#update);
    this.#transcript = new Transcript(services);
    this.#composer = new Composer(services);
    this.#alternatives = new Alternatives(services);
    const switchTo = (offer: Offer) => {
      this.#composer.focus();
      void link.act({ kind: "switch", ...offer }, `Switching to ${offer.name}`);
    };
    this.element.append(
      this.#toolbar.element,
      this.#transcript.element,
      notices(link, switchTo),
      this.#composer.element,
      this.#statusBar.element,
      this.#alternatives.element,
    );
    // Only a growing answer waits for a frame, so that a view which says that it is current is.
    store.listen(() => (session.isBusy ? this.#schedule() : this.#update()), signal);
    link.watch(["_is_inspecting"], this.#update);
    link.onChange(this.#update);
    signal.addEventListener("abort", () => cancelAnimationFrame(this.#frame));
  }

  #schedule(): void {
    this.#frame ||= requestAnimationFrame(this.#update);
  }

  #update = (): void => {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const hadFocus = this.element.contains(document.activeElement);
    this.#toolbar.update();
    this.#transcript.update(this.#toolbar.showsTokens);
    this.#alternatives.update();
    this.#composer.update();
    this.#statusBar.update(this.#session);
    // On the notebook, the next keys would be its shortcuts, such as D, D.
    const focused = document.activeElement;
    if (hadFocus && (!this.element.contains(focused) || focused?.matches(":disabled, [hidden]")))
      this.#composer.focus();
  };

  /** The notebook's shortcuts are suppressed in here, but for those that are no part of typing, such as saving. */
  #routeKey(event: KeyboardEvent): void {
    if (event.key === "Escape" && !event.defaultPrevented && !event.isComposing) this.#session.stop();
    const isGlobal = (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s";
    this.element.toggleAttribute("data-lm-suppress-shortcuts", !isGlobal);
    if (!isGlobal) event.stopPropagation();
  }

  async #ask(action: Asking, seen?: Promise<number>): Promise<boolean> {
    this.#composer.focus();
    this.#transcript.follow();
    const turn = await this.#session.ask(action, seen);
    if (turn && "text" in action && action.text) this.#composer.keepUntilAnswered(turn, action.text);
    return turn !== null;
  }
}

const widget: AnyWidget = () => {
  let store: Store | undefined;
  return {
    initialize({ model }) {
      store = new Store(model);
    },
    render({ model, el }) {
      const ending = new AbortController();
      el.append(new ChatView(model, store ?? new Store(model), ending.signal).element);
      keepCopy(model, el);
      return () => ending.abort();
    },
  };
};

export default widget;
