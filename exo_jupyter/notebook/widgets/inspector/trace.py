"""The inspector of a Trace."""

import math
from functools import partial
from typing import Any

import numpy as np
import traitlets
from numpy.typing import NDArray

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.captures import NotCaptured
from exo_jupyter.client.interventions.lens import LensChoice, lens_bytes
from exo_jupyter.client.interventions.trace import Trace, lens_of, origin_of, trace_bytes
from exo_jupyter.display.presenter import view_of
from exo_jupyter.notebook.widgets.inspector.base import Inspector
from exo_jupyter.notebook.widgets.inspector.pictures import pictured_trace
from exo_jupyter.notebook.widgets.inspector.spelling import candidate, spelt, unfinished
from exo_jupyter.notebook.widgets.live_widget import Json, Perform
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError

_OVERVIEW_BYTES = 500_000
_THUMBNAIL = 32  # the most cells on a side
_DETAIL_CELLS = 2**21
_LENS_PAGE = 32  # tokens; each takes the model's head once for every layer
_LENS_TOP = 5


class TraceInspector(Inspector[Trace]):
    """The widget that shows a trace's attention, head by head, and its logit lens.

    Only the lens needs the model, so the rest stays usable when that goes.
    """

    overview = traitlets.Dict().tag(sync=True)
    detail = traitlets.Dict().tag(sync=True)
    lens = traitlets.Dict().tag(sync=True)

    def __init__(self, trace: Trace) -> None:
        view = view_of(trace)
        overview: dict[str, Any] = {**spelt(trace_bytes(trace)), "positions": trace.positions, "layers": []}
        try:
            layers = sorted(trace.attention)
            if not trace.positions:
                raise NotCaptured("The reply ended before any of this trace's positions.")
        except NotCaptured as error:
            overview["problem"], detail = str(error), {}
        else:
            thumbnails = _thumbnails([trace.attention[layer] for layer in layers], trace.positions)
            overview |= {"layers": layers, "shape": thumbnails.shape, "levels": thumbnails.tobytes()}
            overview["heads"] = [len(trace.attention[layer]) for layer in layers]
            detail = _detail(trace, layers[0], 0)
            view = pictured_trace(trace, thumbnails, layers)
        super().__init__(trace, kind="trace", overview=overview, detail=detail)
        self.keep(view)
        if origin := inner(trace).origin:
            self.follow(origin.model)

    def _on_action(self, action: Json, perform: Perform) -> None:
        if action["type"] == "head":  # here, since the worker may be waiting for the ranks
            perform(partial(self._show_head, action["layer"], action["head"]))
        else:
            self._worker.submit(partial(perform, partial(self._read_lens, action["page"])))

    def _trace(self) -> Trace:
        if (trace := self._hold.get()) is None:
            raise RequestError("No variable holds this trace any longer. Run its cell again.")
        return trace

    def _show_head(self, layer: int, head: int) -> None:
        self.detail = _detail(self._trace(), layer, head)

    def _read_lens(self, page: int) -> None:
        """Send the view one page of the lens. Page 0 has the last tokens."""
        trace = self._trace()
        pages = math.ceil(len(trace.positions) / _LENS_PAGE)
        stop = len(trace.positions) - page % pages * _LENS_PAGE
        rows = slice(max(0, stop - _LENS_PAGE), stop)
        top_k = min(_LENS_TOP, origin_of(trace, "lens").model.settled().vocab_size)
        lens, prompt = lens_of(trace, LensChoice(top_k), rows), trace_bytes(trace)
        begun = [unfinished(prompt[: position + 1]) for position in trace.positions[rows]]
        self.lens = {
            "page": page % pages,
            "pages": pages,
            "layers": lens.layers,
            "positions": trace.positions[rows],
            "pieces": [
                [[candidate(token, part) for token in top] for top, part in zip(layer, begun, strict=True)]
                for layer in lens_bytes(lens).predicted
            ],
            "probs": lens.probs.astype("<f4").tobytes(),
        }


def _thumbnails(layers: list[Floats], queries: list[int]) -> NDArray[np.uint8]:
    """[layers, heads, queries, keys]: the root of each block's greatest weight, so that thin lines stay.

    It runs from 1 to 255, and 0 is masked.
    """
    heads = max(map(len, layers))
    side = max(2, min(_THUMBNAIL, math.isqrt(_OVERVIEW_BYTES // (heads * len(layers)))))
    down, across = (np.arange(min(side, n)) * n // min(side, n) for n in layers[0].shape[1:])
    levels = np.zeros((len(layers), heads, len(down), len(across)), np.uint8)
    for index, weights in enumerate(layers):
        greatest = np.maximum.reduceat(np.maximum.reduceat(weights, across, axis=2), down, axis=1)
        levels[index, : len(weights)] = np.sqrt(np.nan_to_num(greatest).clip(0, 1)) * 254 + 1
    levels[:, :, across > np.maximum.reduceat(queries, down)[:, None]] = 0
    return levels


def _detail(trace: Trace, layer: int, head: int) -> dict[str, Any]:
    """One head's weights for the view; of a very long trace, only the last queries."""
    weights = trace.attention[layer][head]
    first = max(0, len(weights) - max(1, _DETAIL_CELLS // weights.shape[1]))
    return {"layer": layer, "head": head, "first": first, "weights": weights[first:].astype("<f4").tobytes()}
