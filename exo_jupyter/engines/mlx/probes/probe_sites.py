"""Where each site of a layer lies, found by watching the layer build its graph. Nothing is evaluated."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.mlx.boundary import leaves
from exo_jupyter.engines.mlx.cache_tensors import CacheTensors
from exo_jupyter.engines.mlx.dataflow import PASSES, Dataflow, unevaluated
from exo_jupyter.engines.mlx.graph import dependencies
from exo_jupyter.engines.mlx.intercept import Model, calls_intercepted, first_argument, overridden
from exo_jupyter.engines.mlx.kv_cache.rows import Cache
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import flatten
from exo_jupyter.engines.mlx.probes.attention import Attention, FusedAttention, attention_intercepted
from exo_jupyter.engines.mlx.probes.residual_tracking import ResidualStream, Term
from exo_jupyter.protocol.model_spec import ENGINE_SITES, Site

_OUTPUTS: tuple[Site, ...] = ("attention_output", "mlp_output")
_ATTENTION: tuple[Site, ...] = ("scores", "attention", "heads")
_NOT_ONE_VECTOR = "the model passes more than one vector for each token from layer to layer"


@dataclass
class ProbeSites:
    hidden: int = 0
    heads: int = 0
    head_dim: int = 0
    neurons: int = 0
    fused: bool = True  # whether its attention is MLX's kernel
    key_layer: int | None = None  # whose cache its attention looks at
    projection: str = ""  # the path of the module that takes the heads
    down_projection: str = ""  # the path of the module that takes the neurons
    terms: dict[Term, Site] = field(default_factory=dict)
    unserved: dict[Site, str] = field(default_factory=dict)

    def refuse(self, sites: Sequence[Site], reason: str) -> None:
        self.unserved = dict.fromkeys(sites, reason) | self.unserved


def find_sites(
    model: Model, flow: Dataflow, contents: list[CacheTensors], layers: range
) -> dict[int, ProbeSites]:
    """Find each layer's sites, before the model is split. A layer is judged alone, whatever `layers` is."""
    if not flow.in_order:
        return _closed(layers, "the model's code does not call each of its layers once, in order")
    try:
        caches = make_prompt_cache(model)
        prefill, decode = (_run(model, caches, tokens, contents, layers) for tokens in PASSES)
    except Exception as error:  # such a model still generates
        return _closed(layers, f"its code could not be followed ({type(error).__name__}: {error})")
    for layer, sites in prefill.items():
        if sites != decode[layer]:
            sites.refuse(_ATTENTION + _OUTPUTS, "it runs one token quite unlike it runs many")
        if not _head_reads_one_array(flow):
            sites.refuse(["residual"], _NOT_ONE_VECTOR)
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


class _Visit:
    """One call of one layer."""

    def __init__(self, layer: int, tokens: int, contents: list[CacheTensors], caches: list[Cache]) -> None:
        self.sites = ProbeSites()
        self._layer, self._tokens, self._contents, self._caches = layer, tokens, contents, caches
        self._attentions: list[Attention] = []
        self._inputs: list[tuple[Any, mx.array]] = []  # of the matrices that are applied after attention
        self._products: list[tuple[Any, mx.array, mx.array]] = []
        self._addends: dict[Term, mx.array] = {}

    def call(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        given, run = first_argument(partial(original, module), args, kwargs)
        if not self._is_stream(given):
            self.sites.refuse(["embedding", "residual", *_OUTPUTS], _NOT_ONE_VECTOR)
        start = mx.zeros_like(given)  # cuts the graph, which keeps the searches below short
        stream = ResidualStream(start, self._note_addend)
        matrices = {name: part for name, part in module.named_modules() if _is_matrix(part)}
        with (
            stream.followed(module),
            attention_intercepted(self._tokens, self._note_attention),
            calls_intercepted(list(matrices.values()), self._note_product),
        ):
            result = run(start)
        self._judge(stream.states, next(leaves(result))[1], matrices)
        return result

    def _is_stream(self, value: Any) -> bool:
        return isinstance(value, mx.array) and value.shape[:-1] == (1, self._tokens)

    def _note_addend(self, term: Term, addend: mx.array) -> mx.array:
        self._addends[term] = copy(addend)
        return addend

    def _note_attention(self, attention: Attention) -> mx.array:
        self._attentions.append(attention)
        return copy(attention.output)

    def _note_product(self, product: Any, module: Any, x: mx.array, *args: Any, **kwargs: Any) -> Any:
        y = product(module, x, *args, **kwargs)
        if self._is_stream(x) and isinstance(y, mx.array):
            self._products.append((module, copy(x), copy(y)))
            if self._attentions:
                self._inputs.append((module, copy(x)))
        return y

    def _judge(self, states: list[mx.array], result: Any, matrices: dict[str, Any]) -> None:
        sites = self.sites
        sites.hidden = states[0].shape[-1]
        attentions: list[Attention] = [call for call in self._attentions if isinstance(call, FusedAttention)]
        attentions = attentions or self._attentions
        if len(attentions) > 1:
            sites.refuse(
                _ATTENTION + _OUTPUTS, f"it attends {len(attentions)} times, so the site is ambiguous"
            )
        elif attentions:
            self._find_attention(attentions[0], matrices)
        elif self._contents[self._layer].main:
            sites.refuse(_ATTENTION + _OUTPUTS, "it computes attention by a kernel of its own")
        else:
            sites.refuse(_ATTENTION, "it is recurrent" if self._is_recurrent() else "it has no attention")
        if not self._is_stream(result):
            sites.refuse(["residual", *_OUTPUTS], _NOT_ONE_VECTOR)
        elif dependencies([[result]], states) != [{len(states) - 1}] or len(states) == 1:
            sites.refuse(_OUTPUTS, "it does not simply add the outputs of its parts to the residual stream")
        else:
            self._find_outputs(states, attentions)
        self._find_neurons(states, matrices)
        sites.refuse(
            ["queries", "keys", "values", "residual_mid", "router"], "the mlx engine does not find it"
        )

    def _find_neurons(self, states: list[mx.array], matrices: dict[str, Any]) -> None:
        sites = self.sites
        if reason := sites.unserved.get("mlp_output"):
            sites.refuse(["neurons"], reason)
            return
        (output,) = (self._addends[term] for term, site in sites.terms.items() if site == "mlp_output")
        (found,) = dependencies([[output]], [*(y for _, _, y in self._products), *states])
        if len(found) != 1 or max(found) >= len(self._products):
            sites.refuse(["neurons"], "its MLP does not end in a single matrix")
            return
        matrix, x, _ = self._products[found.pop()]
        sites.down_projection = next(name for name, module in matrices.items() if module is matrix)
        sites.neurons = x.shape[-1]

    def _is_recurrent(self) -> bool:
        return any(not part.loose for part in self._contents[self._layer].parts)

    def _find_attention(self, attention: Attention, matrices: dict[str, Any]) -> None:
        sites = self.sites
        sites.heads, sites.fused = attention.heads, isinstance(attention, FusedAttention)
        sites.key_layer = self._layer if self._contents[self._layer].main else self._donor(attention)
        if sites.key_layer is None:
            sites.refuse(_ATTENTION, "its attention is of the model's own kind")
            return
        reached = dependencies([[x] for _, x in self._inputs], [attention.output])
        first = next((pair for pair, found in zip(self._inputs, reached, strict=True) if found), None)
        if first is None or first[1].shape[-1] % attention.heads:
            sites.refuse(["heads"], "no single projection takes the outputs of its heads")
        else:
            sites.projection = next(name for name, module in matrices.items() if module is first[0])
            sites.head_dim = first[1].shape[-1] // attention.heads

    def _donor(self, attention: Attention) -> int | None:
        earlier = {c.layer: self._caches[c.main.index].keys for c in self._contents[: self._layer] if c.main}
        (found,) = dependencies([[attention.keys]], list(earlier.values()))
        return list(earlier)[found.pop()] if len(found) == 1 else None

    def _find_outputs(self, states: list[mx.array], attentions: list[Attention]) -> None:
        terms: list[Term] = [(number,) for number in range(len(states) - 1)]
        found: dict[Site, Term] = {}
        if attentions:
            found = self._around_attention(terms, states, attentions[0])
        elif self._is_recurrent():
            found = dict(zip(_OUTPUTS, terms, strict=False))
        elif len(terms) == 1:
            found = {"mlp_output": terms[0]}
        self.sites.terms = {term: site for site, term in found.items()}
        for site, part in zip(_OUTPUTS, ("attention", "MLP"), strict=True):
            if site not in found:
                self.sites.refuse([site], f"it has no {part} whose output is added to the residual stream")

    def _around_attention(
        self, terms: list[Term], states: list[mx.array], attention: Attention
    ) -> dict[Site, Term]:
        """The MLP's output is the next that is added after the attention's."""
        reached = dependencies([[x] for x in self._addends.values()], [attention.output, *states])
        attended = {term for term, found in zip(self._addends, reached, strict=True) if 0 in found}
        if len(terms) == 1 and (0, 0) in attended and (0, 1) not in attended:  # side by side, as in GPT-J
            terms = [(0, 0), (0, 1)]
        first = next((order for order, term in enumerate(terms) if term in attended), len(terms))
        return dict(zip(_OUTPUTS, terms[first:], strict=False))


def _is_matrix(module: Any) -> bool:
    return getattr(module.get("weight"), "ndim", 0) == 2
