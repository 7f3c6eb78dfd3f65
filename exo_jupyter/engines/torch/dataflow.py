"""Watches a model run on mock weights, to learn how data flows between its layers and where it can be cut.

Every storage is labelled with where its values came from, and every operation is noted as a read by the layer
in progress. A layer's result is copied and labelled as such. So whatever else of an earlier layer is read has
come some other way: through a cache, a dictionary, a module's attribute or a change in place.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode

from exo_jupyter.engines import cuts
from exo_jupyter.engines.cuts import PASSES, SHARE, UNSENDABLE, LayerInputs, LeafPath, Span
from exo_jupyter.engines.intercept import overridden
from exo_jupyter.engines.torch.boundary import BoundaryFormat, leaves, map_tensors
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers, layer_lists
from exo_jupyter.protocol.model_spec import Structure

# A weight's name; a layer's result; the number of a layer that made it and did not return it; None: tokens.
_Source = str | tuple[int, LeafPath] | int | None

aten = torch.ops.aten
_SHAPE_ONLY = {
    *(aten.empty_like, aten.full_like, aten.ones_like, aten.zeros_like),
    *(aten.new_empty, aten.new_full, aten.new_ones, aten.new_zeros),
}


@dataclass
class Dataflow:
    """What each part of a model reads, as traced. It tells where a pipeline may cut."""

    vocab_size: int  # of the logits
    embedded: int  # the number of tokens that it can be given
    uncounted: set[
        int
    ]  # tokens that take no position, which a later chunk would not know (RoBERTa's padding)
    in_order: bool  # whether a pass calls its layers at most once, from first to last
    layers: list[LayerInputs]
    head: LayerInputs
    loop: set[str]  # the weights by which the code between the layers decides what to do
    owners: dict[str, int]  # the layer of each weight that is in one
    results: list[list[Any]]  # [layer][pass]: what it returned. Empty for a layer that text does not reach
    shared: list[Span] = field(default_factory=list)  # what ties layers, apart from results and weights

    @property
    def head_is_rowwise(self) -> bool:
        """Whether the logits follow from the last layer's first result alone, as the logit lens needs."""
        last = len(self.layers) - 1
        firsts = {(last, next(leaves(each))[0]) for each in self.results[last]}
        return last + 1 not in ties_of(self) and not self.head.tokens and self.head.results == firsts

    def sent(self, layer: int) -> list[LeafPath]:
        """The parts of a layer's result that anything after it reads."""
        later = [*self.layers[layer + 1 :], self.head]
        return sorted({place for stage in later for source, place in stage.results if source == layer})

    def format_at(self, cut: int) -> BoundaryFormat:
        """How the result of the layer before a legal cut crosses it."""
        return BoundaryFormat(self.results[cut - 1][0], self.sent(cut - 1))


def trace(model: Model) -> Dataflow:
    """Run a prefill and a decode step of a model that has `mock_weights`."""
    recorder, cache = _Recorder(model), None
    with ExitStack() as stack:
        for index, layer in enumerate(decoder_layers(model)):
            stack.enter_context(overridden(layer, partial(recorder.call_layer, index)))
        for length in PASSES:
            output = recorder.run(torch.arange(length)[None] + 1, cache)
            cache = output.get("cache")
    return recorder.flow(output.logits.shape[-1])


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        super().__init__()
        self._model = model
        self._sources: WeakKeyDictionary[torch.UntypedStorage, frozenset[_Source]] = WeakKeyDictionary()
        self._weights = model.state_dict(keep_vars=True)
        for name, weight in reversed(self._weights.items()):  # a tied one goes by its first name
            self._sources[weight.untyped_storage()] = frozenset([name])
        self._results: list[list[Any]] = [[] for _ in decoder_layers(model)]
        self._reads: list[set[_Source]] = [set() for _ in range(len(self._results) + 1)]  # the head is last
        self._pending: set[_Source] = set()  # all that was read since the last layer returned
        self._decisive: set[_Source] = set()
        self._layer: int | None = None  # that is running
        self._calls: list[list[int]] = []  # of each pass

    def run(self, tokens: torch.Tensor, cache: Any) -> Any:
        self._sources[tokens.untyped_storage()] = frozenset([None])
        self._calls.append([])
        with self:
            output = self._model(input_ids=tokens, cache=cache, use_cache=True)
        self._pending |= self._sources_of([output.logits])
        self._charge(-1)
        return output

    def call_layer(self, index: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._calls[-1].append(index)
        # An argument counts even if it is not used now: it may be at another length.
        self._pending |= self._sources_of([*args, *kwargs.values()])
        self._layer = index
        result = map_tensors(partial(self._as_result, index), original(*args, **kwargs))
        self._layer = None
        self._charge(index)
        self._results[index].append(result)
        return result

    def flow(self, vocab_size: int) -> Dataflow:
        *layers, head = map(_inputs, self._reads)
        first = self._calls[0]
        shared = [
            (min(source, index), max(source, index), SHARE)
            for index, sources in enumerate(self._reads)
            for source in sources
            if isinstance(source, int)
        ]
        return Dataflow(
            vocab_size=vocab_size,
            embedded=getattr(self._model.get_input_embeddings(), "num_embeddings", vocab_size),
            uncounted={
                each.padding_idx
                for each in self._model.modules()
                if hasattr(each, "create_position_ids_from_input_ids")
            },
            in_order=bool(first) and all(each == sorted(set(first)) for each in self._calls),
            layers=layers,
            head=head,
            loop=_inputs(self._decisive).weights,
            owners=self._owners(),
            results=self._results,
            shared=shared,
        )

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        sources = self._sources_of([*args, *(kwargs or {}).values()])
        self._pending |= sources
        if function.is_view or function.overloadpacket in _SHAPE_ONLY:
            return result
        if self._layer is None and isinstance(result, bool | int | float):
            self._decisive |= sources
        made = sources if self._layer is None else frozenset([self._layer])
        for tensor in _tensors([result]):  # one that was changed in place keeps its earlier sources too
            if self._layer is not None and _is_count(tensor):
                continue
            storage = tensor.untyped_storage()
            self._sources[storage] = self._sources.get(storage, made) | made
        return result

    def _as_result(self, index: int, place: LeafPath, tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.clone()
        self._sources[copy.untyped_storage()] = frozenset([(index, place)])
        return copy

    def _sources_of(self, values: Iterable[Any]) -> frozenset[_Source]:
        return frozenset().union(*(self._sources.get(x.untyped_storage(), ()) for x in _tensors(values)))

    def _charge(self, stage: int) -> None:
        self._reads[stage] |= self._pending
        self._pending = set()

    def _owners(self) -> dict[str, int]:
        owners = {}
        for path, layers in layer_lists(self._model).items():
            for index, layer in enumerate(layers):
                for name, weight in layer.state_dict(keep_vars=True, prefix=f"{path}.{index}.").items():
                    if name in self._sources[weight.untyped_storage()]:
                        owners[name] = index
        return owners


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _is_count(tensor: torch.Tensor) -> bool:
    """A recurrent layer counts its tokens in such a tensor. Other ranks keep count in shadows."""
    return bool(tensor.ndim == 0 and tensor.dtype == torch.int64)


def _inputs(sources: set[_Source]) -> LayerInputs:
    weights = {each for each in sources if isinstance(each, str)}
    return LayerInputs(weights, {each for each in sources if isinstance(each, tuple)}, None in sources)


def structure_of(flow: Dataflow) -> Structure:
    later = flow.loop.union(*(stage.weights for stage in flow.layers[1:]))
    all_embed = bool(later - flow.owners.keys())
    structure = cuts.structure_with(
        ties_of(flow), len(flow.layers), flow.vocab_size, in_order=flow.in_order, all_embed=all_embed
    )
    return replace(structure, plain_cuts=tuple(cut for cut in structure.cuts if flow.format_at(cut).is_plain))


def ties_of(flow: Dataflow) -> dict[int, str]:
    """What the layers around each illegal cut do. The last cut is that before the head."""
    spans = [*cuts.bypasses([*flow.layers, flow.head], flow.owners), *flow.shared, *_awkward_results(flow)]
    return cuts.ties_within(spans, len(flow.layers), in_order=flow.in_order)


def _awkward_results(flow: Dataflow) -> Iterator[Span]:
    arities = set()
    for index, results in enumerate(flow.results):
        if not results:
            yield index, index + 1, "include one that text passes by"
            continue
        prefill, decode = (dict(leaves(each)) for each in (results[0], results[-1]))
        # The stand-ins for all earlier layers return this one's result, so the loop must unpack them alike.
        arities.add(tuple(decode))
        is_plain = all(
            x is None or isinstance(x, torch.Tensor) for x in [*prefill.values(), *decode.values()]
        )
        if len(arities) > 1 or not is_plain:
            yield index, index + 1, UNSENDABLE
        for place in flow.sent(index):
            earlier, later = prefill.get(place), decode.get(place)
            # A tensor that grows with the context would have to be sent whole for every token.
            if earlier is not None and later is not None and later.numel() > earlier.numel():
                yield index, index + 1, SHARE
