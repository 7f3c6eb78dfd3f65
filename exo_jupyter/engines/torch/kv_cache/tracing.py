"""Finds a model's CacheLayout by running a few tokens through it."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, LinearAttentionLayer

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.torch.attention import AttentionCall, intercepted
from exo_jupyter.engines.torch.kv_cache import states
from exo_jupyter.engines.torch.kv_cache.layout import OUTSIDE, CacheLayout, RotaryOrder, Slot, halved
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers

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
_SAME_DIRECTION = 0.999  # a cosine that allows for rounding to 16 bits


def trace_caches(model: Model) -> CacheLayout:
    """Run the whole model, which may have mock weights, in the type that it is to compute in.

    Raises Unsupported if it keeps anything for a sequence outside a cache, or has no cache.
    """
    layers, model_type = decoder_layers(model), model.config.get_text_config().model_type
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
    cache = states.mapped(states.hollow, cache)  # a rank keeps the examples of all layers, held or not
    if not (is_default and len(cache.layers) == len(blank.layers) and _counts_tokens(cache)):
        slot = Slot(frozenset(range(len(layers))), cache, is_own=True)
        return CacheLayout(model_type, keyword, blank, {0: slot}, len(layers), is_whole=True)
    slots = {
        index: Slot(frozenset(writers), layer, not _is_known(layer), trace.rotary.get(index))
        for index, writers in sorted(trace.writers.items())
        for layer in [cache.layers[index]]
    }
    stretched = [path for path, module in model.named_modules() if _is_stretched(module)]
    return CacheLayout(model_type, keyword, blank, slots, len(layers), stretched=stretched)


class _Trace:
    """Sees which layer changes each slot, and what attention is given."""

    def __init__(self, cache: Any, layers: Sequence[nn.Module]) -> None:
        self._cache, self._layers = cache, layers
        self._seen = self._look()
        self.writers: defaultdict[int, set[int]] = defaultdict(set)
        self.rotary: dict[int, RotaryOrder] = {}  # of each slot that holds a latent
        self._projected: list[Tensor] = []  # what each matrix of the running layer gave for the first token

    def run(self, call: Callable[[Tensor], Any]) -> None:
        attributes = []
        with ExitStack() as stack:
            stack.enter_context(intercepted(self))
            for index, layer in enumerate(self._layers):
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: self._blame(OUTSIDE)))
                stack.enter_context(layer.register_forward_hook(lambda *_, i=index: self._blame(i)))
                for matrix in (each for each in layer.modules() if isinstance(each, nn.Linear)):
                    stack.enter_context(matrix.register_forward_hook(self._note))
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
                self.rotary.setdefault(index, self._order(self._cache.layers[index]))
        return call.eager()[0]

    def _note(self, _: nn.Module, __: Any, result: Any) -> None:
        if isinstance(result, Tensor) and result.numel():
            self._projected.append(result.reshape(-1, result.shape[-1])[0].float())

    def _order(self, latent: Any) -> RotaryOrder:
        """At position 0 RoPE turns nothing, so a key is the end of what the latent's matrix gave."""
        stored = latent.values[0, 0, 0].float()
        width = len(stored)
        found: list[tuple[float, RotaryOrder]] = [(_SAME_DIRECTION, "unknown")]
        for key in (each[-width:] for each in self._projected if len(each) == latent.keys.shape[3] + width):
            found.append((float(torch.cosine_similarity(key, stored, dim=0)), "projected"))
            found.append((float(torch.cosine_similarity(key[halved(width)], stored, dim=0)), "halved"))
        return max(found)[1]

    def _blame(self, layer: int) -> None:
        seen = self._look()
        for index in self._changed(seen):
            self.writers[index].add(layer)
        self._seen, self._projected = seen, []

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
