/** Shows what a `Link` knows: whether the view is current, what is being done, and what has failed. */

import { button, iconButton, once } from "./controls";
import { fill, h, setText } from "./dom";
import { closeIcon } from "./icons";
import type { Failure, Link, Offer } from "./link";
import { LABELS } from "./liveness";

/** A dot and a few words, for a view's heading. It also marks `root` with the state. */
export function indicator(link: Link, root: HTMLElement): HTMLElement {
  const text = h("span");
  const element = h("span", { class: "exo-indicator", role: "status", "aria-label": "Liveness" }, text);
  link.onChange(() => {
    const { state, note } = link.liveness;
    const [doing] = link.isWaitingForCell ? ["Waiting for the running cell"] : link.working;
    const isActing = doing !== undefined && (state === "current" || state === "updating");
    const ownNote = state === "updating" && link.isUsable && note;
    root.dataset["liveness"] = isActing ? "updating" : state;
    setText(text, isActing ? `${doing}…` : ownNote ? `${ownNote}…` : LABELS[state]);
    element.title = note;
  });
  return element;
}

/** Why the view is not current, and its failures. With `onSwitch`, it offers other models once its own is gone. */
export function notices(link: Link, onSwitch?: (offer: Offer) => void): HTMLElement {
  const banner = h("div", { class: "exo-banner", role: "alert" });
  const element = h("div", { class: "exo-notices" }, banner);
  const rows = new Map<string, HTMLElement>();
  let shown = "";
  link.onChange(() => {
    const { state, note } = link.liveness;
    const offers = state === "gone" && onSwitch ? link.availability.offers : [];
    // A view's own updates are brief and many, and must not move the page.
    banner.hidden = state === "current" || (state === "updating" && link.isUsable);
    if (shown !== (shown = JSON.stringify([banner.hidden || note, offers]))) {
      const offer = (each: Offer) =>
        button(
          `Switch to ${each.name}`,
          once(() => onSwitch?.(each)),
        );
      fill(banner, !banner.hidden && h("span", {}, note), ...offers.map(offer));
    }
    for (const [id, row] of rows) {
      if (link.failures.some((failure) => failure.id === id)) continue;
      // On the notebook, the next keys would be its shortcuts.
      if (row.contains(document.activeElement)) element.closest<HTMLElement>("[tabindex]")?.focus();
      row.remove();
      rows.delete(id);
    }
    for (const failure of link.failures)
      if (!rows.has(failure.id)) rows.set(failure.id, element.appendChild(failureRow(link, failure)));
    for (const row of rows.values())
      row.querySelector("button")?.toggleAttribute("disabled", !link.isConnected);
    element.hidden = banner.hidden && !rows.size;
  });
  return element;
}

function failureRow(link: Link, failure: Failure): HTMLElement {
  const { title, message, log } = failure;
  const details = log && h("details", {}, h("summary", {}, "Log"), h("pre", { tabindex: 0 }, log));
  return h(
    "div",
    { class: "exo-failure", role: "alert" },
    h("div", {}, h("strong", {}, `${title} failed. `), message, details),
    iconButton(
      closeIcon,
      "Dismiss",
      once(() => link.dismiss(failure)),
    ),
  );
}
