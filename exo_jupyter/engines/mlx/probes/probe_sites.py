"""Where each site of a layer lies, found by watching the layer build its graph. Nothing is evaluated."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.cuts import PASSES
from exo_jupyter.engines.intercept import Model, calls_intercepted, first_argument, overridden
from exo_jupyter.engines.layer_sites import (
    ATTENTION_SITES,
    LATENT,
    MLP_SITES,
    NO_PROJECTION,
    NOT_ADDED,
    NOT_IN_ORDER,
    NOT_ONE_VECTOR,
    NOT_WEIGHED,
    OUTPUT_SITES,
    ROW_SITES,
    SIDE_BY_SIDE,
    LayerSites,
)
from exo_jupyter.engines.mlx.boundary import leaves
from exo_jupyter.engines.mlx.cache_tensors import CacheTensors
from exo_jupyter.engines.mlx.dataflow import Dataflow, unevaluated
from exo_jupyter.engines.mlx.graph import dependencies, operations_between
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import flatten
from exo_jupyter.engines.mlx.probes.attention import (
    Attention,
    FusedAttention,
    Rows,
    Update,
    attention_intercepted,
    scaling_intercepted,
    updates_intercepted,
)
from exo_jupyter.engines.mlx.probes.residual_tracking import ResidualStream, Term
from exo_jupyter.engines.mlx.probes.routing import Routing, count_experts, routing_intercepted
from exo_jupyter.protocol.model_spec import ENGINE_SITES, Site

# Operations that change no number, and the mark of those that were fused.
_REARRANGING = re.compile("Compiled|AsType|Broadcast|ExpandDims|Flatten|Unflatten|Reshape|Transpose")


@dataclass
class ProbeSites(LayerSites):
    """The places of one layer's sites."""

    fused: bool = True  # whether its attention is MLX's kernel
    mixture: str = ""  # the path of the module that runs the routed experts
    terms: dict[Term, Site] = field(default_factory=dict)
    mid_state: int | None = None  # which of the residual stream's states the MLP reads


def find_sites(
    model: Model, flow: Dataflow, contents: list[CacheTensors], layers: range
) -> dict[int, ProbeSites]:
    """Find each layer's sites, before the model is split. A layer is judged alone, whatever `layers` is."""
    if not flow.in_order:
        return _closed(layers, NOT_IN_ORDER)
    try:
        caches = make_prompt_cache(model)
        prefill, decode = (_run(model, caches, tokens, contents, layers) for tokens in PASSES)
    except Exception as error:  # such a model still generates
        return _closed(layers, f"its code could not be followed ({type(error).__name__}: {error})")
    for layer, sites in prefill.items():
        if sites != decode[layer]:
            inner = [*ATTENTION_SITES, *OUTPUT_SITES, "residual_mid", *MLP_SITES]
            sites.refuse(inner, "it runs one token quite unlike it runs many")
        if not _head_reads_one_array(flow):
            sites.refuse(["residual_mid", "residual"], NOT_ONE_VECTOR)
    return prefill


def _closed(layers: range, reason: str) -> dict[int, ProbeSites]:
    return {layer: ProbeSites(unserved=dict.fromkeys(ENGINE_SITES, reason)) for layer in layers}


def _head_reads_one_array(flow: Dataflow) -> bool:
    place, _ = next(leaves(flow.results[-1][0]))
    return flow.head.results == {(len(flow.layers) - 1, place)}


def _run(
    model: Model, caches: list[Cache], tokens: int, contents: list[CacheTensors], layers: range
) -> dict[int, ProbeSites]:
    visits = {layer: _Visit(layer, tokens, contents, list(flatten(caches))) for layer in layers}
    with ExitStack() as stack:
        stack.enter_context(unevaluated())
        for layer, visit in visits.items():
            stack.enter_context(overridden(model.layers[layer], visit.call))
        model(mx.zeros((1, tokens), mx.int32), cache=caches)
    return {layer: visit.sites for layer, visit in visits.items()}


class _Product(NamedTuple):
    """One call of a module that has a matrix."""

    path: str
    input: mx.array
    output: mx.array


class _Visit:
    """One call of one layer. It keeps handles of its own, since `x += y` re-points the model's."""

    def __init__(self, layer: int, tokens: int, contents: list[CacheTensors], caches: list[Cache]) -> None:
        self.sites = ProbeSites()
        self._layer, self._tokens, self._contents, self._caches = layer, tokens, contents, caches
        self._fetched: list[Rows] = []  # from its own cache
        self._scaled: list[mx.array] = []  # after that
        self._attentions: list[Attention] = []
        self._products: list[_Product] = []
        self._mixtures: dict[str, int] = {}  # the number of experts, by path
        self._routings: list[Routing] = []
        self._addends: dict[Term, mx.array] = {}

    def call(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        given, run = first_argument(partial(original, module), args, kwargs)
        if not self._is_stream(given):
            self.sites.refuse(["embedding", "residual", *OUTPUT_SITES], NOT_ONE_VECTOR)
        start = mx.zeros_like(given)  # cuts the graph, which keeps the searches below short
        stream = ResidualStream(start, self._note_addend)
        with stream.followed(module), ExitStack() as stack:
            for interception in self._interceptions(module):
                stack.enter_context(interception)
            result = run(start)
        self._judge(stream.states, next(leaves(result))[1])
        return result

    def _interceptions(self, module: Any) -> Iterator[AbstractContextManager[None]]:
        parts = dict(module.named_modules())
        paths = {id(part): path for path, part in parts.items()}
        yield calls_intercepted(list(filter(_is_matrix, parts.values())), partial(self._note_product, paths))
        yield attention_intercepted(self._tokens, self._note_attention)
        if main := self._contents[self._layer].main:
            yield updates_intercepted(self._caches[main.index], self._note_update)
            yield scaling_intercepted(self._note_scaled)
        for path, part in parts.items():
            if experts := count_experts(part):
                self._mixtures[path] = experts
                yield routing_intercepted(module, part, self._routings.append)

    def _is_stream(self, value: Any) -> bool:
        return isinstance(value, mx.array) and value.shape[:-1] == (1, self._tokens)

    def _note_addend(self, term: Term, addend: mx.array) -> mx.array:
        self._addends[term] = copy(addend)
        return addend

    def _note_update(self, update: Update, keys: mx.array, values: mx.array) -> Rows:
        self._fetched.append(update(keys, values))
        return self._fetched[-1]

    def _note_scaled(self, array: mx.array) -> mx.array:
        if self._fetched:
            self._scaled.append(copy(array))
        return array

    def _note_attention(self, attention: Attention) -> mx.array:
        self._attentions.append(attention)
        return copy(attention.output)

    def _note_product(
        self, paths: dict[int, str], product: Any, module: Any, x: mx.array, *args: Any, **kwargs: Any
    ) -> Any:
        y = product(module, x, *args, **kwargs)
        if self._is_stream(x) and isinstance(y, mx.array):
            self._products.append(_Product(paths[id(module)], copy(x), copy(y)))
        return y

    def _judge(self, states: list[mx.array], result: Any) -> None:
        sites = self.sites
        sites.hidden = states[0].shape[-1]
        attentions: list[Attention] = [call for call in self._attentions if isinstance(call, FusedAttention)]
        attentions = attentions or self._attentions
        if len(attentions) == 1:
            self._find_attention(attentions[0], result)
        else:
            has_keys = self._contents[self._layer].main is not None
            sites.refuse_attention(len(attentions), has_keys=has_keys, is_recurrent=self._is_recurrent())
        if not self._is_stream(result):
            sites.refuse(["residual", *OUTPUT_SITES], NOT_ONE_VECTOR)
        elif dependencies([[result]], states) != [{len(states) - 1}] or len(states) == 1:
            sites.refuse(OUTPUT_SITES, NOT_ADDED)
        else:
            self._find_outputs(states, attentions)
        sites.refuse_without(list(sites.terms.values()))
        if "mlp_output" not in sites.unserved:
            self._find_mlp(states)

    def _is_recurrent(self) -> bool:
        return any(not part.loose for part in self._contents[self._layer].parts)

    def _find_attention(self, attention: Attention, result: mx.array) -> None:
        sites = self.sites
        sites.heads, sites.fused = attention.heads, isinstance(attention, FusedAttention)
        sites.key_layer = self._layer if self._contents[self._layer].main else self._donor(attention)
        if sites.key_layer is None:
            sites.refuse(ATTENTION_SITES, "its attention is of the model's own kind")
            return
        reached = dependencies([[each.input] for each in self._products], [attention.output])
        first = next((each for each, found in zip(self._products, reached, strict=True) if found), None)
        if first is None or first.input.shape[-1] % attention.heads:
            sites.refuse(["values", "heads"], NO_PROJECTION)
        else:
            sites.projection, sites.head_dim = first.path, first.input.shape[-1] // attention.heads
        if self._contents[sites.key_layer].latent:
            sites.refuse(["queries", *ROW_SITES], LATENT)
        else:
            self._find_queries(attention)
            self._find_rows(attention, result)

    def _donor(self, attention: Attention) -> int | None:
        earlier = {c.layer: self._caches[c.main.index].keys for c in self._contents[: self._layer] if c.main}
        (found,) = dependencies([[attention.keys]], list(earlier.values()))
        return list(earlier)[found.pop()] if len(found) == 1 else None

    def _find_queries(self, attention: Attention) -> None:
        if isinstance(attention, FusedAttention):
            self.sites.key_dim = attention.queries.shape[-1]
        elif (
            self._scaled
            and self._scaled[0].shape[:-1] == (1, attention.heads, self._tokens)
            and _arithmetic(self._scaled[0], attention.keys)[:2] == ["Multiply", "Matmul"]
        ):
            self.sites.key_dim = self._scaled[0].shape[-1]
        else:
            self.sites.refuse(["queries", "keys"], "it computes its scores in a way of its own")

    def _find_rows(self, attention: Attention, result: mx.array) -> None:
        """What the cache is given must be what attention uses."""
        sites = self.sites
        if sites.key_layer != self._layer:
            sites.refuse(ROW_SITES, f"it reads the keys and values of layer {sites.key_layer}")
            return
        if len(self._fetched) != 1:
            sites.refuse(ROW_SITES, "it fills its cache in a way of its own")
            return
        for site, rows, width in zip(
            ROW_SITES, self._fetched[0], (sites.key_dim, sites.head_dim), strict=True
        ):
            if isinstance(attention, FusedAttention):
                used = attention.keys if site == "keys" else attention.values
                is_unchanged = used is rows or not _arithmetic(rows, used)
            else:
                is_unchanged = _arithmetic(rows, result)[:1] == ["Matmul"]
            if not is_unchanged or rows.shape[-1] != width:
                sites.refuse([site], f"it changes its {site} between its cache and its attention")

    def _find_outputs(self, states: list[mx.array], attentions: list[Attention]) -> None:
        terms: list[Term] = [(number,) for number in range(len(states) - 1)]
        found: dict[Site, Term] = {}
        if attentions:
            found = self._around_attention(terms, states, attentions[0])
        elif self._is_recurrent():
            found = dict(zip(OUTPUT_SITES, terms, strict=False))
        elif len(terms) == 1:
            found = {"mlp_output": terms[0]}
        self.sites.terms = {term: site for site, term in found.items()}

    def _around_attention(
        self, terms: list[Term], states: list[mx.array], attention: Attention
    ) -> dict[Site, Term]:
        """The MLP's output is the next that is added after the attention's."""
        reached = dependencies([[x] for x in self._addends.values()], [attention.output, *states])
        attended = {term for term, found in zip(self._addends, reached, strict=True) if 0 in found}
        if len(terms) == 1 and (0, 0) in attended and (0, 1) not in attended:  # side by side, as in GPT-J
            terms = [(0, 0), (0, 1)]
        first = next((order for order, term in enumerate(terms) if term in attended), len(terms))
        return dict(zip(OUTPUT_SITES, terms[first:], strict=False))

    def _find_mlp(self, states: list[mx.array]) -> None:
        sites = self.sites
        (term,) = (term for term, site in sites.terms.items() if site == "mlp_output")
        output = self._addends[term]
        if term[0] > 0 and dependencies([[output]], states) == [{term[0]}]:
            sites.mid_state = term[0]
        else:
            sites.refuse(["residual_mid"], SIDE_BY_SIDE)
        if self._mixtures:
            sites.refuse(["neurons"], "its MLP is a mixture of experts")
            self._find_router(output)
            return
        (found,) = dependencies([[output]], [*(each.output for each in self._products), *states])
        if len(found) == 1 and max(found) < len(self._products):
            last = self._products[found.pop()]
            sites.down_projection, sites.neurons = last.path, last.input.shape[-1]
            sites.refuse(["router"], "its MLP has no experts")
        else:
            sites.refuse(MLP_SITES, "its MLP is of the model's own kind")

    def _find_router(self, output: mx.array) -> None:
        sites = self.sites
        sites.mixture, sites.experts = next(iter(self._mixtures.items()))
        if len(self._mixtures) > 1 or len(self._routings) != 1 or not _is_summed(self._routings[0], output):
            sites.refuse(["router"], NOT_WEIGHED)


def _is_matrix(module: Any) -> bool:
    return getattr(module.get("weight"), "ndim", 0) == 2


def _is_summed(routing: Routing, output: mx.array) -> bool:
    total = "Sum" if routing.chosen.shape[-1] > 1 else "Squeeze"
    return _arithmetic(routing.outputs, output)[:2] == ["Multiply", total]


def _arithmetic(source: mx.array, result: mx.array) -> list[str]:
    """The operations that change the numbers of `source` on their way to `result`."""
    names = (_REARRANGING.sub("", name) for name in operations_between(source, result))
    return [name for name in names if name]
