"""Runs one range of a model's layers through the model's own, unchanged `__call__`.

Layers before the range become stand-ins that return what the previous shard sent, and the pass is
abandoned after the range's last layer. MLX is lazy, so an embedding that nothing then uses is never
computed, nor its weights read.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from exo_jupyter.engines.cuts import PASSES, LeafPath
from exo_jupyter.engines.intercept import Model, wrap
from exo_jupyter.engines.mlx import boundary
from exo_jupyter.engines.mlx.boundary import leaves, map_arrays, new_handles
from exo_jupyter.engines.mlx.dataflow import Dataflow, structure_of
from exo_jupyter.engines.mlx.kv_cache.lanes import Lanes
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.protocol.arrays import Boundary


class _Stop(Exception):
    """Leaves the model's loop with a layer's result."""


Keeper = Callable[[int, Any], None]  # is shown the results that a pass has at each depth


class _Pass(NamedTuple):
    start: int  # the first layer that runs
    incoming: Any  # what the one before it returned
    decoy: Any  # the same arrays, for the loop to alter between the earlier layers
    depth: int | None  # the pass is abandoned after this many of the model's layers
    rows: mx.array | None = None
    keep: Keeper | None = None

    @classmethod
    def between(cls, start: int, depth: int | None, incoming: Any, keep: Keeper | None = None) -> "_Pass":
        return cls(start, incoming, new_handles(incoming), depth, None, keep)


# The pass in progress. Those of a batch take turns, each in a context of its own.
_pass: ContextVar[_Pass] = ContextVar("pass")


class PipelineStage:
    """Makes a whole model run only one rank's layers.

    Attributes:
        weights: The names of the parameters that this range needs.
    """

    def __init__(self, model: Model, flow: Dataflow, layers: range, *, rowwise_head: bool) -> None:
        """`layers` has passed `check_range`. `rowwise_head` vouches that the code after the layers treats
        every position by itself."""
        self.is_last = layers.stop == len(flow.layers)
        self.weights = _weights(flow, layers)
        self._model, self._layers = model, layers
        self._exits = _exits(flow, layers)
        self._vocab_size = flow.vocab_size
        self._expected = flow.results[layers.start - 1][0] if layers.start else None
        self._unread = set() if self.is_last else unread(flow, layers.stop - 1)
        self._decode_shapes = sent_shapes(flow, layers.start - 1) if layers.start else None
        self._token_axes = _token_axes(flow) if self.is_last and rowwise_head else {}
        for depth, layer in enumerate(model.layers[: layers.stop] if flow.in_order else (), 1):
            wrap(layer, partial(self._call_layer, depth))

    def hidden(
        self, tokens: mx.array, caches: SequenceCaches, incoming: Boundary | None, keep: Keeper | None
    ) -> Boundary:
        """The next shard's input, evaluated."""
        result = self._run(tokens, caches, self._pass_to(self._layers.stop, incoming, keep))
        return boundary.pack(result, self._unread)

    def run_to(
        self,
        depth: int,
        tokens: mx.array,
        caches: SequenceCaches,
        incoming: Boundary | None,
        keep: Keeper | None,
    ) -> None:
        """Run the model's first `depth` layers, and any more that are tied to those. It yields nothing."""
        depth = min(each for each in self._exits if each >= depth)
        self._run(tokens, caches, self._pass_to(depth, incoming, keep))
        for index in self._exits[depth]:  # the loop may take masks and positions from them
            caches.fill_with_blanks(index)

    def logits(
        self,
        tokens: mx.array,
        caches: SequenceCaches,
        incoming: Boundary | None,
        rows: Sequence[int],
        keep: Keeper | None,
    ) -> mx.array:
        """Lazy float32 logits, [len(rows), vocab]."""
        if len(rows) == 0:
            self._run(tokens, caches, self._pass_to(self._layers.stop, incoming, keep))
            return mx.zeros((0, self._vocab_size), mx.float32)
        return self._logits(tokens, caches, self._pass_to(None, incoming, keep), rows)

    def rerun(self, layers: range, tokens: mx.array, caches: SequenceCaches, received: Any) -> Any:
        """The result of some layers between legal cuts, from that of the layer before them."""
        return self._run(tokens, caches, _Pass.between(layers.start, layers.stop, received))

    def rerun_head(
        self, tokens: mx.array, caches: SequenceCaches, received: Any, rows: Sequence[int]
    ) -> mx.array:
        """`logits`, from the result of the last layer."""
        return self._logits(tokens, caches, _Pass.between(self._layers.stop, None, received), rows)

    def try_out(self, tokens: mx.array, caches: SequenceCaches, received: Any) -> None:
        """Call all of this shard's code, given the result of the layer before it."""
        depth = None if self.is_last else self._layers.stop
        self._run(tokens, caches, _Pass.between(self._layers.start, depth, received))

    def can_join(self, incoming: Boundary | None) -> bool:
        """Whether it is what one token needs of the previous shard."""
        shapes = incoming and [tuple(tensor.shape) for tensor in incoming.tensors]
        return self._decode_shapes is None or shapes == self._decode_shapes

    def decode(self, tokens: mx.array, lanes: Lanes, incoming: Sequence[Boundary]) -> Any:
        """Run one token in each lane. It yields lazy logits [lanes, vocab], or a Boundary for each lane."""
        joined = None if self._expected is None else boundary.join(incoming)
        this_pass = self._pass_to(None if self.is_last else self._layers.stop, joined, None)
        with lanes.extended() as full:
            result = self._call_model(tokens[:, None], full, this_pass)
        if self.is_last:
            return result.squeeze(1).astype(mx.float32)
        return boundary.split(boundary.pack(result, self._unread))

    def _pass_to(self, depth: int | None, incoming: Boundary | None, keep: Keeper | None) -> _Pass:
        return _Pass.between(self._layers.start, depth, self._receive(incoming), keep)

    def _logits(
        self, tokens: mx.array, caches: SequenceCaches, this_pass: _Pass, rows: Sequence[int]
    ) -> mx.array:
        if len(rows) == tokens.size:
            logits = self._run(tokens, caches, this_pass)[0]
        elif self._token_axes:
            logits = self._run(tokens, caches, this_pass._replace(rows=mx.array(list(map(int, rows)))))[0]
        else:
            logits = self._run(tokens, caches, this_pass)[0][mx.array(list(map(int, rows)))]
        return logits.astype(mx.float32)

    def _run(self, tokens: mx.array, caches: SequenceCaches, this_pass: _Pass) -> Any:
        with caches.extended(tokens.size) as full:
            return self._call_model(tokens[None], full, this_pass)

    def _call_model(self, tokens: mx.array, caches: list[Cache], this_pass: _Pass) -> Any:
        begun = _pass.set(this_pass)
        try:
            return self._model(tokens, cache=caches)
        except _Stop as stopped:
            return stopped.args[0]
        finally:
            _pass.reset(begun)

    def _receive(self, incoming: Boundary | None) -> Any:
        if self._expected is None:
            return None
        if incoming is None:
            raise ValueError("This shard does not start at layer 0, and was given no hidden state.")
        return boundary.unpack(incoming, self._expected)

    def _call_layer(self, depth: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        this_pass = _pass.get()
        if depth < this_pass.start:
            return this_pass.decoy
        result = this_pass.incoming if depth == this_pass.start else original(*args, **kwargs)
        if this_pass.keep:
            this_pass.keep(depth, result)
        if this_pass.depth == depth:
            raise _Stop(result)
        is_thinned = this_pass.rows is not None and depth == self._layers.stop
        return map_arrays(self._take_rows, result) if is_thinned else result

    def _take_rows(self, place: LeafPath, array: mx.array) -> mx.array:
        axis = self._token_axes.get(place)
        return array if axis is None else mx.take(array, _pass.get().rows, axis=axis)


def caches_of(flow: Dataflow, layers: range) -> tuple[list[int], list[int]]:
    """The caches that a range of layers holds, and those of which it needs a shadow."""
    held = [index for index, use in enumerate(flow.caches) if not use.layers or min(use.layers) in layers]
    return held, [index for index, use in enumerate(flow.caches) if use.loop_reads and index not in held]


def _exits(flow: Dataflow, layers: range) -> dict[int, list[int]]:
    """The depths at which a pass may stop, each with the caches of rows that it then leaves behind."""
    held, _ = caches_of(flow, layers)
    exits: dict[int, list[int]] = {layers.stop: []}
    for depth in set(structure_of(flow).cuts) & set(layers[1:]):
        left = {i: flow.caches[i] for i in held if min(flow.caches[i].layers, default=0) >= depth}
        if not any(use.loop_reads and use.layout.kind == "own" for use in left.values()):
            exits[depth] = [index for index, use in left.items() if use.layout.has_rows]
    return exits


def _weights(flow: Dataflow, layers: range) -> set[str]:
    stages = [*flow.layers[layers.start : layers.stop], flow.loop]
    if layers.stop == len(flow.layers):
        stages.append(flow.head)
    # A layer is held whole: a short trace need not touch all of it (an indexer, an expert).
    owned = {name for name, layer in flow.owners.items() if layer in layers}
    return owned.union(*(stage.weights for stage in stages))


def sent_shapes(flow: Dataflow, layer: int, result: Any = None) -> list[tuple[int, ...]]:
    """Of the arrays that the next shard is sent of a layer's result, by default of that for one token."""
    left_out, returned = unread(flow, layer), leaves(flow.results[layer][1] if result is None else result)
    return [tuple(x.shape) for place, x in returned if isinstance(x, mx.array) and place not in left_out]


def unread(flow: Dataflow, layer: int) -> set[LeafPath]:
    """What `layer` returns and nothing later looks at, such as all of its keys (gemma4)."""
    read = {result for stage in [*flow.layers, flow.head] for result in stage.results}
    returned = leaves(flow.results[layer][0])
    return {place for place, leaf in returned if isinstance(leaf, mx.array) and (layer, place) not in read}


def _token_axes(flow: Dataflow) -> dict[LeafPath, int]:
    """The axis of positions in each array that the head reads; empty unless rows can be dropped there."""
    last = len(flow.layers) - 1
    if not flow.in_order or flow.head.tokens or any(layer != last for layer, _ in flow.head.results):
        return {}
    prefill, decode = (dict(leaves(result)) for result in flow.results[last])
    axes = {}
    for _, place in flow.head.results:
        if not all(isinstance(result.get(place), mx.array) for result in (prefill, decode)):
            return {}
        sizes = list(zip(prefill[place].shape, decode[place].shape, strict=False))
        if [pair for pair in sizes if pair[0] != pair[1]] != [PASSES]:
            return {}
        axes[place] = sizes.index(PASSES)
    return axes
