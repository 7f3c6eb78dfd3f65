"""What a model keeps in its cache, and for which layer, found by running a few tokens through it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer

from exo_jupyter.engines.cache_contents import UNKNOWN_LAYOUT
from exo_jupyter.engines.cache_format import row_bytes
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.torch.attention import AttentionCall, intercepted
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.encoding import RowFormat
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers
from exo_jupyter.protocol.model_spec import CacheCost

OUTSIDE = -1  # in place of a layer, for the model's code around them
_PASSES = (2, 1)  # tokens
_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
# A subclass may lay out its tensors in any way, so it does not count.
_KNOWN = (
    DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)

# How attention can be given each sequence's own rows: as the cache holds them, or as the layer makes them of
# all sequences' rows laid end to end. None if the model's code needs more than each row's position.
ByPosition = Literal["stored", "packed"] | None


@dataclass(frozen=True)
class Slot:
    """An entry of `cache.layers` that the model writes, or else a whole cache of the model's own class."""

    writers: frozenset[int]  # layers
    example: Any  # as it was after a few tokens
    is_own: bool  # whether only the model knows its layout
    is_latent: bool = False

    @property
    def layer(self) -> int:
        return min(self.writers - {OUTSIDE}, default=0)

    @property
    def has_rows(self) -> bool:
        return not self.is_own and getattr(self.example, "keys", None) is not None

    @property
    def recurrent(self) -> dict[tuple[Any, ...], Tensor]:
        """An example of each tensor of its recurrent state, by its path."""
        found = () if self.is_own else states.tensors(self.example)
        return {path: each for path, each in found if path[0] in ("conv_states", "recurrent_states")}

    @property
    def window(self) -> int:
        return int(getattr(self.example, "sliding_window", 0))

    @property
    def kv_heads(self) -> int:
        return int(self.example.keys.shape[1])

    def formats(self, bits: int | None) -> list[RowFormat]:
        """Of the keys, and of the values."""
        return [RowFormat(x.shape[3], x.dtype, bits) for x in (self.example.keys, self.example.values)]

    def costs(self, bits: int | None) -> Iterator[CacheCost]:
        if self.is_own:
            yield from _own_costs(self.example)
        if self.has_rows:
            pair = (self.example.keys, self.example.values)
            size = sum(x.shape[1] * row_bytes(x.shape[3], bits, x.dtype.itemsize) for x in pair)
            yield CacheCost(size, self.window)
        if self.recurrent:
            yield CacheCost(fixed=states.nbytes(self.recurrent))


@dataclass(frozen=True)
class CacheLayout:
    """The cache that transformers would make for a model."""

    keyword: str  # by which the model is given it
    blank: Any
    slots: dict[int, Slot]  # by index in `cache.layers`
    n_layers: int
    is_whole: bool = False  # whether the cache is of the model's own class, and so is its one slot
    by_position: ByPosition = None  # see `trials`
    stretched: Sequence[str] = ()  # the paths of the RoPEs that go by a call's largest position

    @property
    def ties(self) -> list[range]:
        """Layers that write to one slot, and so must be on one rank."""
        inner = (slot.writers - {OUTSIDE} for slot in self.slots.values())
        return [range(min(each), max(each) + 1) for each in inner if len(each) > 1]

    def of_layer(self, layer: int) -> dict[int, Slot]:
        return {index: slot for index, slot in self.slots.items() if slot.layer == layer}

    def costs(self, cache_bits: int | None = None) -> tuple[tuple[CacheCost, ...], ...]:
        """For each layer. Raises Unsupported unless the model has rows, and all can have `cache_bits`."""
        if cache_bits and any(slot.is_own for slot in self.slots.values()):
            raise Unsupported(f"it cannot have cache_bits={cache_bits}, since {UNKNOWN_LAYOUT}")
        if cache_bits and not any(slot.has_rows for slot in self.slots.values()):
            raise Unsupported(f"it cannot have cache_bits={cache_bits}, since it holds no keys or values")
        return tuple(
            tuple(cost for slot in self.of_layer(layer).values() for cost in slot.costs(cache_bits))
            for layer in range(self.n_layers)
        )


def trace_caches(model: Model) -> CacheLayout:
    """Run the whole model, which may have mock weights, in the type that it is to compute in.

    Raises Unsupported if it keeps anything for a sequence outside a cache, or has no cache.
    """
    layers = decoder_layers(model)
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in _KEYWORDS if name in parameters), None)
    if keyword is None:
        raise Unsupported("transformers' code for it has no cache")
    with torch.no_grad():
        is_default = model._supports_default_dynamic_cache()  # noqa: SLF001
        blank = DynamicCache(config=model.config) if is_default else _own_blank(model, keyword)
        cache = states.mapped(torch.clone, blank)
        trace = _Trace(cache, layers)
        trace.run(lambda tokens: model(input_ids=tokens, use_cache=True, **{keyword: cache}))
    if not states.nbytes(cache):
        raise Unsupported("transformers' code for it stores nothing in its cache")
    if not (is_default and len(cache.layers) == len(blank.layers) and _counts_tokens(cache)):
        slot = Slot(frozenset(range(len(layers))), cache, is_own=True)
        return CacheLayout(keyword, blank, {0: slot}, len(layers), is_whole=True)
    slots = {
        index: Slot(frozenset(writers), layer, not _is_known(layer), index in trace.latent)
        for index, writers in sorted(trace.writers.items())
        for layer in [cache.layers[index]]
    }
    stretched = [path for path, module in model.named_modules() if _is_stretched(module)]
    return CacheLayout(keyword, blank, slots, len(layers), stretched=stretched)


class _Trace:
    """Sees which layer changes each slot, and what attention is given."""

    def __init__(self, cache: Any, layers: Sequence[nn.Module]) -> None:
        self._cache, self._layers = cache, layers
        self._seen = self._look()
        self.writers: defaultdict[int, set[int]] = defaultdict(set)
        self.latent: set[int] = set()

    def run(self, call: Callable[[Tensor], Any]) -> None:
        attributes = []
        with ExitStack() as stack:
            stack.enter_context(intercepted(self))
            for index, layer in enumerate(self._layers):
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: self._blame(OUTSIDE)))
                stack.enter_context(layer.register_forward_hook(lambda *_, i=index: self._blame(i)))
            for tokens in _PASSES:
                call(torch.arange(tokens)[None] + 2 + tokens)
                self._blame(OUTSIDE)
                attributes.append(self._attributes())
        first, second = attributes
        if any(place in first and not torch.equal(first[place], second[place]) for place in second):
            raise Unsupported("its layers keep a sequence's state in themselves, and not in a cache")

    def storing(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return keys, values

    def attend(self, call: AttentionCall) -> Tensor:
        """A latent has one head, from which the layer makes other keys."""
        for index in self._changed(self._look()):
            keys = getattr(self._cache.layers[index], "keys", None)
            if keys is not None and keys.shape[:2] == (1, 1) and not torch.equal(keys, call.key[:, :1]):
                self.latent.add(index)
        return call.eager()[0]

    def _blame(self, layer: int) -> None:
        seen = self._look()
        for index in self._changed(seen):
            self.writers[index].add(layer)
        self._seen = seen

    def _changed(self, seen: list[list[tuple[Tensor, int]]]) -> list[int]:
        marks = [[[(id(x), version) for x, version in slot] for slot in each] for each in (self._seen, seen)]
        return [index for index, (old, new) in enumerate(zip(*marks, strict=False)) if old != new]

    def _look(self) -> list[list[tuple[Tensor, int]]]:
        """Each slot's tensors, and how often they have been written to."""
        slots = getattr(self._cache, "layers", ())
        return [[(x, x._version) for _, x in states.tensors(slot)] for slot in slots]  # noqa: SLF001

    def _attributes(self) -> dict[tuple[int, str], Tensor]:
        modules = (module for layer in self._layers for module in layer.modules())
        return {(id(m), k): x.clone() for m in modules for k, x in vars(m).items() if isinstance(x, Tensor)}


def _own_blank(model: Model, keyword: str) -> Any:
    """The cache that a model makes for itself, as its first layer is given it."""
    given: list[tuple[Any, Any]] = []

    def look(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        holders = (each for each in (*args, *kwargs.values()) if isinstance(each, Cache | list))
        given.extend((each, states.mapped(torch.clone, each)) for each in holders)

    with decoder_layers(model)[0].register_forward_pre_hook(look, with_kwargs=True):
        made = getattr(model(input_ids=torch.tensor([[3]]), use_cache=True), keyword, None)
    blank = next((twin for each, twin in given if each is made), None)
    if blank is None:
        raise Unsupported("it has a cache of its own kind, which its layers are not given")
    return blank


def _counts_tokens(cache: Cache) -> bool:
    """Whether each slot that has keys has one for each token, as a shadow pretends."""
    used = (each for each in cache.layers if getattr(each, "keys", None) is not None)
    return all(each.get_seq_length() == sum(_PASSES) for each in used)


def _is_known(layer: Any) -> bool:
    rows = [x for x in (getattr(layer, name, None) for name in ("keys", "values")) if x is not None]
    return type(layer) in _KNOWN and all(
        x.ndim == 4 and x.shape[:3] == (1, *rows[0].shape[1:3]) for x in rows
    )


def _is_stretched(module: nn.Module) -> bool:
    kinds = str(getattr(module, "rope_type", ""))
    return not any(module.children()) and ("dynamic" in kinds or "longrope" in kinds)


def _own_costs(example: Any) -> Iterator[CacheCost]:
    """A bound for tensors of unknown meaning. A recurrent state is fixed, and any other may grow."""
    fixed = growing = 0
    for path, tensor in states.tensors(example):
        if {"keys", "values", "compressed_states"} & set(path):
            growing += tensor.nbytes // max(1, tensor.shape[-2]) if tensor.ndim > 1 else 0
        elif tensor.ndim:
            fixed += tensor.nbytes
    yield CacheCost(growing, fixed=fixed)
