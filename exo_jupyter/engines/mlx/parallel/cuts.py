"""Where a model can be cut.

A cut before layer c is right if all that passes from one side to the other is what layer c - 1
returns. Each rule below finds spans of layers that something else ties together.
"""

from collections import defaultdict
from collections.abc import Iterator

import mlx.core as mx

from exo_jupyter.engines.mlx.nesting import is_plain, leaves
from exo_jupyter.engines.mlx.parallel.dataflow import Dataflow
from exo_jupyter.protocol.model_spec import Structure

_Span = tuple[int, int, str]  # its first and last layer, and what they do
_SHARE = "share keys or other state"


def structure_of(flow: Dataflow) -> Structure:
    n_layers = len(flow.layers)
    if not flow.in_order:
        reason = "the model's code does not call each of its layers once, in order"
        return Structure(n_layers, flow.vocab_size, (), reason)
    illegal: dict[int, str] = {}
    for rule in (_shared_objects, _bypasses, _loop_reads, _awkward_results):
        for first, last, what in rule(flow):
            for cut in range(first + 1, min(last + 1, n_layers)):
                illegal.setdefault(cut, what)
    cuts = tuple(cut for cut in range(1, n_layers) if cut not in illegal)
    all_embed = any(stage.weights - flow.owners.keys() for stage in [*flow.layers[1:], flow.loop])
    return Structure(n_layers, flow.vocab_size, cuts, _describe(illegal), all_embed)


def _shared_objects(flow: Dataflow) -> Iterator[_Span]:
    for layers in flow.sharers:
        yield min(layers), max(layers), _SHARE


def _bypasses(flow: Dataflow) -> Iterator[_Span]:
    """Arrays that reach a layer other than through the one before it."""
    for index, stage in enumerate([*flow.layers, flow.head]):
        for source, _ in stage.results:
            yield (source + 1, index, _SHARE) if source < index else (index, source + 1, _SHARE)
        for weight in stage.weights:
            # A later layer's weight can simply be held twice (muse_spark applies the next layer's norm).
            yield flow.owners.get(weight, index), index, _SHARE
    if flow.loop.results:
        yield 0, len(flow.layers), "feed a state that the model keeps outside them"


def _loop_reads(flow: Dataflow) -> Iterator[_Span]:
    """A shadow tells the loop how long a cache was before the step, and no more."""
    for cache in flow.caches:
        if cache.layers and cache.loop_reads:
            yield min(cache.layers), max(cache.loop_reads), _SHARE
            if not cache.can_shadow:
                yield 0, len(flow.layers), "take their positions from a cache of the model's own kind"


def _awkward_results(flow: Dataflow) -> Iterator[_Span]:
    read = {result for stage in flow.layers for result in stage.results}
    arities = set()
    for index, (prefill, decode) in enumerate(flow.results):
        # The stand-ins for all earlier layers return this one's result, so the loop must unpack them alike.
        arities.add(len(decode) if isinstance(decode, tuple | list) else None)
        if len(arities) > 1 or not all(is_plain(leaf) for _, leaf in leaves([prefill, decode])):
            yield index, index + 1, "exchange values that cannot be sent between ranks"
        before = dict(leaves(prefill))
        for place, leaf in leaves(decode):
            earlier = before.get(place)
            # An array that grows with the context would have to be sent whole for every token.
            if (index, place) in read and isinstance(earlier, mx.array) and _grew(earlier, leaf):
                yield index, index + 1, _SHARE


def _grew(earlier: mx.array, later: mx.array) -> bool:
    return isinstance(later, mx.array) and later.size > earlier.size


def _describe(illegal: dict[int, str]) -> str:
    runs: dict[str, list[list[int]]] = defaultdict(list)
    for cut, what in sorted(illegal.items()):
        if illegal.get(cut - 1) == what:
            runs[what][-1][1] = cut
        else:
            runs[what].append([cut - 1, cut])
    return "; ".join(
        f"layers {', '.join(f'{first} to {last}' for first, last in spans)} {what}"
        for what, spans in runs.items()
    )
