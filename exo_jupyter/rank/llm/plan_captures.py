"""Works out what a request's captures need of the ranks, and refuses what cannot be had. Pure."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import CaptureSpec, EditSpec, Probes, Selection
from exo_jupyter.protocol.llm.kv_cache import UNKNOWN_TOKEN
from exo_jupyter.protocol.llm.requests import RowShapes, Tracing
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site
from exo_jupyter.protocol.units import size
from exo_jupyter.rank.interventions.hooks import HOOK_CHUNK
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.selections import Extent
from exo_jupyter.text.decoding import TokenDecoder

_USUAL: tuple[Site, ...] = ("residual", "attention")
_STEP_BYTES = 2**25  # of captures in one step, which pass through every later rank
_HOOKED_STEP_BYTES = 10**9  # the most, where a hook's chunk may not be cut


@dataclass(frozen=True)
class CapturePlan:
    """One request's captures.

    Attributes:
        order: The position of each row, as the client has asked for them. It may repeat and be unsorted.
        most_tokens: In one step.
    """

    probes: Probes
    order: Sequence[int]
    most_tokens: float
    layers: tuple[int, ...]
    unserved: dict[Site, dict[int, str]]
    n_layers: int
    row_bytes: int  # that the client gets for each position
    shapes: RowShapes

    @property
    def depth(self) -> int | None:
        """How many layers must run for all that it finds. None if it needs the logits too."""
        reads = [(edit.site, edit.layer) for edit in self.probes.edits if edit.kind == "Read"]
        points = [*self.probes.captures, *reads]
        needs_head = any(site == "logits" for site, _ in points)
        return None if needs_head else 1 + max((layer for _, layer in points), default=0)

    def header(self, tokens: Sequence[int], vocabulary: TokenDecoder, rows: Sequence[int] = ()) -> Tracing:
        pieces = tuple("" if token == UNKNOWN_TOKEN else vocabulary.piece(token) for token in tokens)
        fragments = vocabulary.fragments([token for token in tokens if token != UNKNOWN_TOKEN])
        contents = tuple(rows), self.layers, self.n_layers, self.unserved
        return Tracing(tuple(tokens), pieces, *contents, fragments, nbytes=len(rows) * self.row_bytes)


def plan_captures(
    wanted: CaptureSpec,
    edits: tuple[EditSpec, ...],
    capabilities: ModelCapabilities,
    extent: Extent,
    *,
    with_logits: bool = False,
    with_gradients: bool = False,
) -> CapturePlan:
    """`edits` are resolved. `with_logits` says that the client also gets each row's logits.

    `with_gradients`, it gets as much again.
    """
    layers, points, unserved = _chosen_points(wanted, capabilities)
    chosen: Selection = extent.resolved(wanted.positions)
    order = extent.listed(chosen)
    probes = Probes(edits, tuple(points), tuple(sorted(set(chosen))) if isinstance(chosen, tuple) else chosen)
    row_bytes = _row_bytes(points, capabilities, extent.stop)
    sent_bytes = (row_bytes + 4 * capabilities.vocab_size * with_logits) * (1 + with_gradients)
    if (needed := len(order) * sent_bytes) > wanted.most_bytes:
        options = "max_tokens=" if extent.reach else "logits=False"
        raise RequestError(
            f"This trace would take {size(needed)}, and there is room for {size(wanted.most_bytes)} (half of "
            f"the memory that is free here). Choose less with capture=, layers=, positions= or {options}."
        )
    most_tokens = _most_tokens(probes, len(order), row_bytes)
    shapes = tuple((*point, _row_shape(*point, capabilities)) for point in points)
    return CapturePlan(
        probes, order, most_tokens, tuple(layers), unserved, len(capabilities.layers), sent_bytes, shapes
    )


def longest_reply(wanted: CaptureSpec, capabilities: ModelCapabilities, extent: Extent) -> int:
    """The most tokens, within `extent`, that a reply may have before its captures outgrow the client."""
    (_, points, _), chosen = _chosen_points(wanted, capabilities), extent.resolved(wanted.positions)

    def exceeds(reach: int) -> bool:
        rows = len(extent._replace(reach=reach).listed(chosen))
        return rows * _row_bytes(points, capabilities, reach) > wanted.most_bytes

    return bisect(range(extent.prompt.stop + 1, extent.stop + 1), False, key=exceeds)


def _chosen_points(
    wanted: CaptureSpec, capabilities: ModelCapabilities
) -> tuple[list[int], list[tuple[Site, int]], dict[Site, dict[int, str]]]:
    """The layers, the sites in them that are captured, and why the others cannot be."""
    layers = sorted(set(capabilities.chosen(wanted.layers, "", lambda _: "")))
    points: list[tuple[Site, int]] = []
    unserved: dict[Site, dict[int, str]] = {}
    for site in dict.fromkeys(_USUAL if wanted.sites is None else wanted.sites):
        own = capabilities.only_layer(site)
        among = layers if own is None else [own]
        if wanted.sites is not None:
            capabilities.serving(site, among if wanted.layers or own is not None else None)
        unserved[site] = {n: why for n in among if (why := capabilities.layers[n].unserved.get(site))}
        points += [(site, layer) for layer in among if layer not in unserved[site]]
    if not points and wanted.sites is None and (why := capabilities.why_not("probe")):
        raise RequestError(f"There is nothing to trace: {why}.")
    return layers, points, unserved


def _most_tokens(probes: Probes, rows: int, row_bytes: int) -> float:
    if not probes.has_hook:
        return max(1, _STEP_BYTES // row_bytes) if rows * row_bytes > _STEP_BYTES else math.inf
    if (needed := min(rows, HOOK_CHUNK) * row_bytes) > _HOOKED_STEP_BYTES:
        raise RequestError(
            f"A Hook takes up to {HOOK_CHUNK} tokens at once. Their captures would take "
            f"{size(needed)}, and the limit is {_HOOKED_STEP_BYTES / 1e9:g} GB. "
            "Choose less with capture=, layers= or positions=."
        )
    return math.inf


def _row_bytes(points: Sequence[tuple[Site, int]], capabilities: ModelCapabilities, length: int) -> int:
    shapes = ((site, _row_shape(site, layer, capabilities)) for site, layer in points)
    return 4 * sum(math.prod(shape) * (length if site in PAIR_SITES else 1) for site, shape in shapes)


def _row_shape(site: Site, layer: int, capabilities: ModelCapabilities) -> tuple[int, ...]:
    """At a site of pairs, it is that for each key."""
    return (capabilities.layers[layer].heads,) if site in PAIR_SITES else capabilities.shape(site, layer)
