"""Watches a model run, lazily, to learn how data flows between its layers and where it can be cut.

Each layer's result is swapped for fresh blank arrays. That cuts the graph at every layer, so whatever
else a later layer still depends on has reached it by some other way.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, make_prompt_cache

from exo_jupyter.engines import cuts
from exo_jupyter.engines.cuts import PASSES, SHARE, UNSENDABLE, LayerInputs, LeafPath, Span
from exo_jupyter.engines.intercept import Model, overridden, override, restore
from exo_jupyter.engines.mlx.boundary import is_plain, is_record, leaves, map_arrays, new_handles
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.mlx.kv_cache import sequence_caches
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.protocol.model_spec import CacheCost, Structure


@dataclass
class CacheUse:
    can_shadow: bool
    cost: CacheCost = field(default_factory=CacheCost)
    layout: sequence_caches.CacheLayout = field(default_factory=sequence_caches.CacheLayout)
    layers: set[int] = field(default_factory=set)  # that are given it
    loop_reads: set[int] = field(default_factory=set)  # how many layers had run when the loop looked at it


@dataclass
class Dataflow:
    """What each part of a model reads, as traced. It tells where a pipeline may cut."""

    vocab_size: int
    in_order: bool  # whether a pass calls each layer once, from first to last
    layers: list[LayerInputs]
    head: LayerInputs
    loop: LayerInputs  # what the caches that belong to no layer are computed from
    owners: dict[str, int]  # the layer of each weight that is in one
    results: list[list[Any]]  # [layer][pass]: what it returned, with blank arrays
    caches: list[CacheUse]  # in the order of `sequence_caches.flatten`
    sharers: list[set[int]]  # for each mutable object, caches included, the layers that are given it


def trace(model: Model) -> Dataflow:
    """Run `model` without evaluating anything, and leave it as it was."""
    recorder = _Recorder(model)
    with recorder.watching():
        for length in PASSES:
            recorder.run(length)
    return recorder.flow()


@contextmanager
def unevaluated() -> Iterator[None]:
    """dbrx reads its routing back to Python in mid-pass, which would compute the whole model."""
    with mock.patch.object(mx.array, "tolist", _zeros_list), mock.patch.object(mx, "eval"):
        yield


class _Recorder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers = list(model.layers)
        self._weights: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
        self._full_cache = make_prompt_cache(model)
        self._caches = list(sequence_caches.flatten(self._full_cache))
        self._uses = {id(cache): CacheUse(sequence_caches.can_shadow(cache)) for cache in self._caches}
        self._objects: dict[int, tuple[Any, set[int]]] = {}  # held, so that no id is used twice
        self._roots: dict[int, list[mx.array]] = defaultdict(list)  # by layer: all that it took and made
        self._logits: list[mx.array] = []
        self._tokens: list[mx.array] = []
        self._results: list[list[Any]] = [[] for _ in self._layers]
        self._calls: list[int] = []  # of this pass
        self._in_order = True
        self._in_loop = False  # in the model's code, but not in a layer's

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(unevaluated())
            for index, layer in enumerate(self._layers):
                stack.enter_context(overridden(layer, partial(self._call_layer, index)))
            for cache in self._caches:
                self._watch_cache(cache)
                stack.callback(restore, cache)
            yield

    def run(self, length: int) -> None:
        self._tokens.append(mx.zeros((1, length), mx.int32))
        self._calls = []
        self._in_loop = True
        self._logits.append(self._model(mx.array(self._tokens[-1]), cache=self._full_cache))
        self._in_loop = False
        self._in_order &= self._calls == list(range(len(self._layers)))

    def flow(self) -> Dataflow:
        for cache in self._caches:
            self._uses[id(cache)].cost = sequence_caches.cost_of(cache)
            self._uses[id(cache)].layout = sequence_caches.CacheLayout.of(cache)
        loose = sequence_caches.arrays_of(cache for cache in self._caches if not self._uses[id(cache)].layers)
        by_layer = [self._roots[index] for index in range(len(self._layers))]
        *layers, head, loop = self._stages([*by_layer, self._logits, loose])
        layer_of = {
            id(array): index
            for index, layer in enumerate(self._layers)
            for _, array in tree_flatten(layer.parameters())
        }
        return Dataflow(
            vocab_size=self._logits[0].shape[-1],
            in_order=self._in_order,
            layers=layers,
            head=head,
            loop=loop,
            owners={name: layer_of[id(w)] for name, w in self._weights.items() if id(w) in layer_of},
            results=self._results,
            caches=[self._uses[id(cache)] for cache in self._caches],
            sharers=[users for _, users in self._objects.values()],
        )

    def _stages(self, groups: list[list[mx.array]]) -> list[LayerInputs]:
        sources: list[tuple[str | tuple[int, LeafPath] | None, mx.array]] = [*self._weights.items()]
        sources += [(None, tokens) for tokens in self._tokens]
        for index, results in enumerate(self._results):
            for result in results:
                sources += [((index, place), x) for place, x in leaves(result) if isinstance(x, mx.array)]
        stages = []
        for found in dependencies(groups, [array for _, array in sources]):
            labels = {sources[index][0] for index in found}
            weights = {label for label in labels if isinstance(label, str)}
            returned = {label for label in labels if isinstance(label, tuple)}
            stages.append(LayerInputs(weights, returned, tokens=None in labels))
        return stages

    def _call_layer(self, index: int, original: Any, this: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._in_loop = False
        given = self._note_arguments(index, (*args, *kwargs.values()))
        result = original(this, *args, **kwargs)
        made = [leaf for _, leaf in leaves(result) if isinstance(leaf, mx.array)]
        self._roots[index] += map(mx.array, made + sequence_caches.arrays_of(given))
        blank = map_arrays(lambda _, array: mx.zeros(array.shape, array.dtype), result)
        self._results[index].append(blank)
        self._calls.append(index)
        self._in_loop = True
        return new_handles(blank)

    def _note_arguments(self, index: int, value: Any) -> list[Cache]:
        """Record what layer `index` is given, and return the caches among it."""
        if isinstance(value, mx.array):
            # An argument counts even if it is not used now: it may be at another length.
            self._roots[index].append(mx.array(value))
        elif not (is_plain(value) or isinstance(value, tuple | nn.Module)):
            self._objects.setdefault(id(value), (value, set()))[1].add(index)
        if id(value) in self._uses:
            self._uses[id(value)].layers.add(index)
            return [value]
        parts = value.caches if isinstance(value, CacheList) else value
        if is_record(value):
            parts = list(vars(value).values())
        if isinstance(parts, tuple | list):
            return [cache for part in parts for cache in self._note_arguments(index, part)]
        return []

    def _watch_cache(self, cache: Cache) -> None:
        def get(this: Any, name: str) -> Any:
            if self._in_loop:
                self._uses[id(this)].loop_reads.add(len(self._calls))
            return object.__getattribute__(this, name)

        override(cache, "__getattribute__", get)


def _zeros_list(array: mx.array) -> Any:
    return np.zeros(array.shape, int).tolist()


def structure_of(flow: Dataflow) -> Structure:
    all_embed = any(stage.weights - flow.owners.keys() for stage in [*flow.layers[1:], flow.loop])
    return cuts.structure_with(
        ties_of(flow), len(flow.layers), flow.vocab_size, in_order=flow.in_order, all_embed=all_embed
    )


def ties_of(flow: Dataflow) -> dict[int, str]:
    """What the layers around each illegal cut do. The last cut is that before the head."""
    rules = (_shared_objects, _bypasses, _loop_reads, _awkward_results)
    spans = (span for rule in rules for span in rule(flow))
    return cuts.ties_within(spans, len(flow.layers), in_order=flow.in_order)


def _shared_objects(flow: Dataflow) -> Iterator[Span]:
    for layers in flow.sharers:
        yield min(layers), max(layers), SHARE


def _bypasses(flow: Dataflow) -> Iterator[Span]:
    yield from cuts.bypasses([*flow.layers, flow.head], flow.owners)
    if flow.loop.results:
        yield 0, len(flow.layers), "feed a state that the model keeps outside them"


def _loop_reads(flow: Dataflow) -> Iterator[Span]:
    """A shadow tells the loop how long a cache was before the step, and no more."""
    for cache in flow.caches:
        if cache.layers and cache.loop_reads:
            yield min(cache.layers), max(cache.loop_reads), SHARE
            if not cache.can_shadow:
                yield 0, len(flow.layers), "take their positions from a cache of the model's own kind"


def _awkward_results(flow: Dataflow) -> Iterator[Span]:
    read = {result for stage in flow.layers for result in stage.results}
    arities = set()
    for index, (prefill, decode) in enumerate(flow.results):
        # The stand-ins for all earlier layers return this one's result, so the loop must unpack them alike.
        arities.add(len(decode) if isinstance(decode, tuple | list) else None)
        if len(arities) > 1 or not all(is_plain(leaf) for _, leaf in leaves([prefill, decode])):
            yield index, index + 1, UNSENDABLE
        before = dict(leaves(prefill))
        for place, leaf in leaves(decode):
            earlier = before.get(place)
            # An array that grows with the context would have to be sent whole for every token.
            if (index, place) in read and isinstance(earlier, mx.array) and _grew(earlier, leaf):
                yield index, index + 1, SHARE


def _grew(earlier: mx.array, later: mx.array) -> bool:
    return isinstance(later, mx.array) and later.size > earlier.size
