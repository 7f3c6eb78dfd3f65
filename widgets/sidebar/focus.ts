/** Keeps the keyboard's place when the row, card or form that had the focus goes away. */

import { type RefObject, useLayoutEffect, useRef } from "react";

/** For the element around the button that opens a form. The button gets the focus back when the form closes. */
export function useOpener(isOpen: boolean): RefObject<HTMLSpanElement> {
  const opener = useRef<HTMLSpanElement>(null);
  const wasOpen = useRef(isOpen);
  useLayoutEffect(() => {
    if (wasOpen.current && !isOpen && document.activeElement === document.body)
      opener.current?.querySelector("button")?.focus({ preventScroll: true });
    wasOpen.current = isOpen;
  }, [isOpen]);
  return opener;
}

/**
 * The focus passes to the nearest part around it that is left, and Tab goes on from there. It never passes
 * to the next row's button, which a key that is still held would press.
 */
export function keepFocus(root: HTMLElement): void {
  let path: HTMLElement[] = []; // the element that has the focus, then those around it
  root.addEventListener("focusin", (event) => {
    path = event.composedPath().filter((each): each is HTMLElement => each instanceof HTMLElement);
  });
  root.addEventListener("focusout", ({ target }) => {
    // Chromium also sends this just before it removes the element.
    queueMicrotask(() => {
      if (path[0] === target && path[0].isConnected) path = [];
    });
  });
  new MutationObserver(() => {
    if (!path[0] || path[0].isConnected) return;
    const heir = path.find((each) => each.isConnected && each.getAttribute("tabindex") === "-1");
    path = [];
    if (document.activeElement === document.body) heir?.focus({ preventScroll: true });
  }).observe(root, { childList: true, subtree: true });
}
