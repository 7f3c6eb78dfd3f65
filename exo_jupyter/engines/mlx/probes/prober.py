"""Lets a probe read and edit activations while the model's own code runs, and gives the logit lens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Probe
from exo_jupyter.engines.intercept import Model, calls_intercepted, first_argument, overridden, wrap
from exo_jupyter.engines.layer_sites import LayerVisit
from exo_jupyter.engines.mlx.boundary import leaves, new_handles, to_host, with_first
from exo_jupyter.engines.mlx.cache_tensors import CacheTensors
from exo_jupyter.engines.mlx.dataflow import Dataflow
from exo_jupyter.engines.mlx.kv_cache import rows
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import CachePlan, SequenceCaches
from exo_jupyter.engines.mlx.probes.attention import (
    Attention,
    FusedAttention,
    Rows,
    Update,
    attention_intercepted,
    reweighted,
    scaling_intercepted,
    updates_intercepted,
)
from exo_jupyter.engines.mlx.probes.probe_sites import ProbeSites
from exo_jupyter.engines.mlx.probes.residual_tracking import ResidualStream, Term
from exo_jupyter.engines.mlx.probes.routing import Routing, routing_intercepted
from exo_jupyter.engines.visitor import HostVisitor, Visitor
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site


def host_visitor(probe: Probe) -> HostVisitor[mx.array]:
    return HostVisitor(probe, lambda values: to_host(values.astype(mx.float32)), mx.array)


class Prober:
    """Hooks the layers for probes. Make it before the PipelineStage, which drops rows in the last layer."""

    def __init__(
        self, model: Model, sites_by_layer: dict[int, ProbeSites], contents: list[CacheTensors]
    ) -> None:
        self._sites_by_layer = sites_by_layer
        self._contents = contents
        self._visits: dict[int, _LayerProbe] = {}  # of the pass in progress
        for layer in sites_by_layer:
            wrap(model.layers[layer], partial(self._call_layer, layer))

    @contextmanager
    def attached(self, visitor: Visitor[mx.array], caches: SequenceCaches, tokens: int) -> Iterator[None]:
        """For one call of the model."""
        layers = {layer for _, layer in visitor.points}
        visits = {layer: self._prepare(visitor, layer, caches, tokens) for layer in layers}
        self._visits = visits
        try:
            yield
        finally:
            self._visits = {}
        for visit in visits.values():
            visit.check_finished()

    def _prepare(
        self, visitor: Visitor[mx.array], layer: int, caches: SequenceCaches, tokens: int
    ) -> "_LayerProbe":
        sites = self._sites_by_layer[layer]
        main = None if sites.key_layer is None else self._contents[sites.key_layer].main
        return _LayerProbe(visitor, layer, sites, caches, main.index if main else None, tokens)

    def _call_layer(self, layer: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if layer in self._visits:
            return self._visits[layer].call(original, *args, **kwargs)
        return original(*args, **kwargs)


class _LayerProbe(LayerVisit[mx.array]):
    """Shows a visitor the sites of one layer, during one call of it."""

    def __init__(
        self,
        visitor: Visitor[mx.array],
        layer: int,
        sites: ProbeSites,
        caches: SequenceCaches,
        key_cache: int | None,
        tokens: int,
    ) -> None:
        super().__init__(visitor, layer, sites)
        self._sites, self._key_cache = sites, key_cache
        self._caches, self._start, self._tokens = caches, caches.length, tokens
        self._has_stored = False  # its keys and values

    def call(self, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, run = first_argument(partial(original, module), args, kwargs)
        x = self._visit("embedding", x)
        with ExitStack() as stack:
            for interception in self._interceptions(module, x):
                stack.enter_context(interception)
            result = run(x)
        return with_first(result, self._visit("residual", next(leaves(result))[1]))

    def _interceptions(self, module: Any, x: mx.array) -> Iterator[AbstractContextManager[None]]:
        """Only those that the pending sites need."""
        sites, wanted, parts = self._sites, self.pending, dict(module.named_modules())
        scales_queries = "queries" in wanted and not sites.fused
        if wanted & {"residual_mid", *sites.terms.values()}:
            yield ResidualStream(x, self._visit_term, self._visit_state).followed(module)
        if wanted & {"keys", "values"} or scales_queries:
            yield updates_intercepted(self._cache, self._store)
        if scales_queries:
            yield scaling_intercepted(lambda array: self._visit_queries(array) if self._has_stored else array)
        if wanted & {"queries", *PAIR_SITES}:
            yield attention_intercepted(self._tokens, self._attend, self._visit_queries)
        if "heads" in wanted:
            visit = partial(self._visit_input, "heads", (sites.heads, sites.head_dim))
            yield calls_intercepted([parts[sites.projection]], visit)
        if "router" in wanted:
            yield routing_intercepted(module, parts[sites.mixture], self._route)
        if "neurons" in wanted:
            visit = partial(self._visit_input, "neurons", (sites.neurons,))
            yield calls_intercepted([parts[sites.down_projection]], visit)

    @property
    def _cache(self) -> rows.Cache:
        assert self._key_cache is not None
        return self._caches.single[self._key_cache]

    def _visit(self, site: Site, array: mx.array, shape: tuple[int, ...] = (-1,)) -> mx.array:
        """`array` has one token's activations after another's, and those are shown in this `shape`."""
        if not self._is_due(site):
            return array
        values = array.reshape(self._tokens, *shape)
        edited = self._visitor.visit(site, self._layer, values)
        return array if edited is values else edited.reshape(array.shape).astype(array.dtype)

    def _visit_input(self, site: Site, shape: tuple[int, ...], product: Any, matrix: Any, x: mx.array) -> Any:
        return product(matrix, self._visit(site, x, shape))

    def _visit_term(self, term: Term, addend: mx.array) -> mx.array:
        return self._visit(self._sites.terms[term], addend) if term in self._sites.terms else addend

    def _visit_state(self, index: int, state: mx.array) -> mx.array:
        return self._visit("residual_mid", state) if index == self._sites.mid_state else state

    def _visit_by_head(self, site: Site, array: mx.array) -> mx.array:
        """`array` is [1, heads, tokens, dim]."""
        by_token = array.swapaxes(1, 2)
        edited = self._visit(site, by_token, by_token.shape[2:])
        return array if edited is by_token else edited.swapaxes(1, 2)

    def _visit_queries(self, queries: mx.array) -> mx.array:
        return self._visit_by_head("queries", queries)

    def _store(self, update: Update, keys: mx.array, values: mx.array) -> Rows:
        fetched = update(self._visit_by_head("keys", keys), self._visit_by_head("values", values))
        self._has_stored = True
        return fetched

    def _route(self, routing: Routing) -> mx.array | None:
        router = routing.router()
        edited = self._visit("router", router)
        if edited is router:
            return None
        return routing.weighted(edited, to_host(edited != 0) | self._visitor.differentiates)

    def _attend(self, attention: Attention) -> mx.array:
        if isinstance(attention, FusedAttention) != self._sites.fused or not self.pending & set(PAIR_SITES):
            return attention.output
        queries = mx.array(list(self._visitor.queries), mx.int32)
        scores = attention.scores(queries)
        columns = self._columns(attention, scores.shape[-1])
        new_scores = self._visitor.score(self._layer, scores, columns) if self._is_due("scores") else scores
        weights = new_weights = attention.weights(new_scores)
        if self._is_due("attention"):
            new_weights = self._visitor.attend(self._layer, weights, columns)
        if (new_scores is scores and new_weights is weights) or not queries.size:
            return attention.output
        changed = ((new_scores != scores) | (new_weights != weights)).any(axis=-1)
        return reweighted(attention, queries, new_weights, changed)

    def _columns(self, attention: Attention, count: int) -> KeyColumns:
        assert self._key_cache is not None
        positions = np.atleast_2d(rows.stored_positions(self._cache))
        if attention.picked is not None:
            positions = positions[:, to_host(attention.picked)]
        if count != positions.shape[1]:
            raise RequestError(f"Layer {self._layer} chose among its keys in a way that cannot be followed.")
        queries = [self._start + index for index in self._visitor.queries]
        held, window = self._caches.held_rows, self._caches.plan.layouts[self._key_cache].window
        return KeyColumns(positions, held, queries, window)


class Unembedding:
    """Applies the model's final norm, head and cap to any residual, by having every layer return it."""

    def __init__(self, model: Model, flow: Dataflow) -> None:
        self._model = model
        self._results = [results[0] for results in flow.results if results]
        shadowed = [index for index, use in enumerate(flow.caches) if use.loop_reads and use.can_shadow]
        self._plan = CachePlan([use.layout for use in flow.caches], [], shadowed)

    def logits(self, residuals: Floats) -> mx.array:
        _, like = next(leaves(self._results[-1]))
        stream = mx.array(np.ascontiguousarray(residuals))[None].astype(like.dtype)
        caches = make_prompt_cache(self._model)
        SequenceCaches(caches, self._plan).advance(1)  # afm7's loop takes keys from a cache, so it needs some
        with ExitStack() as stack:
            for layer, result in zip(self._model.layers, self._results, strict=True):
                stack.enter_context(overridden(layer, _returning(with_first(result, stream))))
            logits: mx.array = self._model(mx.zeros((1, len(residuals)), mx.int32), cache=caches)
        return logits[0].astype(mx.float32)


def _returning(result: Any) -> Any:
    return lambda *_, **__: new_handles(result)
