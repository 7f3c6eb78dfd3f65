/** The inspector of caches and traces. Its other half is exo_jupyter/notebook/widgets/inspector/. */

import type { RenderProps } from "@anywidget/types";
import { h } from "../shared/dom";
import { Link } from "../shared/link";
import { keepCopy } from "../shared/saved";
import { CacheView } from "./cache";
import { traceParts } from "./trace";
import { TraceLink } from "./trace_link";
import "./style.css";

function render({ model, el }: RenderProps): () => void {
  const closed = new AbortController();
  const isCache = model.get("kind") === "cache";
  const label = isCache ? "Cache inspector" : "Trace inspector";
  const root = h("section", { class: "exo exo-inspector", "aria-label": label, tabindex: -1 });
  if (isCache) root.append(...new CacheView(new Link(model, closed.signal), root).parts);
  else root.append(...traceParts(new TraceLink(model, closed.signal), root));
  // The notebook would take arrows, Enter and letters for its own commands. Saving and running stay its own.
  root.addEventListener("keydown", ({ ctrlKey, metaKey, shiftKey, key }) => {
    const isNotebooks = ctrlKey || metaKey || (shiftKey && key === "Enter");
    root.toggleAttribute("data-lm-suppress-shortcuts", !isNotebooks);
  });
  el.append(root);
  keepCopy(model, el);
  return () => closed.abort();
}

export default { render };
