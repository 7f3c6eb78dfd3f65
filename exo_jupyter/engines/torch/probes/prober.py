"""Lets a visitor read and edit activations while the model's own code runs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from exo_jupyter.engines.attention_weights import KeyColumns
from exo_jupyter.engines.base import Probe
from exo_jupyter.engines.layer_sites import LayerVisit
from exo_jupyter.engines.torch.attention import AttentionCall, AttentionHook
from exo_jupyter.engines.torch.boundary import to_device, with_stream
from exo_jupyter.engines.torch.probes.attention import edit_rows, for_queries, with_rows
from exo_jupyter.engines.torch.probes.probe_sites import ProbeSites
from exo_jupyter.engines.torch.probes.routing import reweighed
from exo_jupyter.engines.torch.probes.watcher import (
    EAGER,
    MODULE,
    NOWHERE,
    Call,
    Watcher,
    by_slot,
    redirected,
)
from exo_jupyter.engines.visitor import HostVisitor, Visitor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.held_rows import HeldRows, Positions
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site

Rows = tuple[torch.Tensor, torch.Tensor]  # keys and values, each [1, kv_heads, tokens, dim]


def host_visitor(probe: Probe, device: torch.device) -> HostVisitor[torch.Tensor]:
    return HostVisitor(probe, lambda x: x.float().numpy(force=True), partial(to_device, device=device))


class Prober:
    """Hooks the layers that a visitor wants, for one pass. Between passes the model has no hooks."""

    def __init__(self, layers: Sequence[nn.Module], sites: Mapping[int, ProbeSites]) -> None:
        self.sites = sites
        self._layers = layers

    @contextmanager
    def attached(self, visitor: Visitor[torch.Tensor], start: int, tokens: int) -> Iterator[AttentionHook]:
        """For one call of the model, from the position `start`. The cache must be given the hook."""
        wanted = {layer for _, layer in visitor.points}
        visits = {layer: _LayerProbe(visitor, layer, self.sites[layer], start, tokens) for layer in wanted}
        hook = _Hook()
        with ExitStack() as stack:
            for layer, visit in visits.items():
                module = self._layers[layer]
                stack.enter_context(redirected(module, MODULE, partial(hook.call_layer, visit, module)))
            yield hook
        for visit in visits.values():
            visit.check_finished()


class _Hook:
    """Passes what the cache and the attention interface report to the running layer, if it is probed."""

    def __init__(self) -> None:
        self._visit: _LayerProbe | None = None

    def call_layer(self, visit: "_LayerProbe", /, *args: Any, **kwargs: Any) -> Any:
        self._visit = visit
        try:
            return visit.call(*args, **kwargs)
        finally:
            self._visit = None

    def storing(self, keys: torch.Tensor, values: torch.Tensor) -> Rows:
        return self._visit.storing(keys, values) if self._visit else (keys, values)

    def attend(self, call: AttentionCall) -> torch.Tensor:
        return self._visit.attend(call) if self._visit else call.run()


class _LayerProbe(LayerVisit[torch.Tensor]):
    """Shows a visitor the sites of one layer, during one call of it."""

    def __init__(
        self, visitor: Visitor[torch.Tensor], layer: int, sites: ProbeSites, start: int, tokens: int
    ) -> None:
        super().__init__(visitor, layer, sites)
        self._sites, self._start, self._tokens = sites, start, tokens
        tapped = self.pending | ({"attention"} if "scores" in self.pending else set())
        self._taps = {site: tap for site, tap in sites.taps.items() if site in tapped}
        self._places = {tap.place for tap in self._taps.values()}
        self._watcher = Watcher(self._on_call)
        self._dtype = torch.float32  # of the layer's input, once it is called
        self._positions: Positions | None = None  # of the keys, if the attention interface has told them
        self._changed: torch.Tensor | None = None  # [heads, queries], if scores or weights were replaced
        self._blind: torch.Tensor | None = None  # [heads, queries, 1]: an edit has hidden all their keys

    def call(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(NOWHERE, forward, by_slot(args, kwargs))
        first = next(slot for slot, each in call.arguments.items() if isinstance(each, torch.Tensor))
        self._dtype = call.arguments[first].dtype
        call.arguments[first] = self._visit("embedding", call.arguments[first])
        with self._watcher.watching(module) if self._taps else nullcontext():
            result = call.run()
        self._check_places()
        result = with_stream(result, partial(self._visit, "residual"))
        self.check_finished()  # while a failure still undoes the pass
        return result

    def storing(self, keys: torch.Tensor, values: torch.Tensor) -> Rows:
        with self._watcher.within(None):
            return self._visit_by_head("keys", keys), self._visit_by_head("values", values)

    def attend(self, call: AttentionCall) -> torch.Tensor:
        with self._watcher.within(None):
            call = replace(call, query=self._visit_queries(call.query))
            output = call.run()
            if not self.pending.intersection(PAIR_SITES):
                return output
            rows, self._positions = self._rows(output.device), call.positions
            narrowed = for_queries(call, rows)
            with self._watcher.within(EAGER):
                computed, _ = narrowed.eager()
            return output if self._changed is None else with_rows(output, rows, computed, self._changed)

    def _check_places(self) -> None:
        """A tap is the n-th call of its kind, and that is the same call only if there are as many."""
        for site, ((path, name, _), _) in self._taps.items():
            if self._watcher.counts[path, name] != self._sites.counts[path, name]:
                raise self._unknown(site)

    def _unknown(self, site: Site) -> RequestError:
        return RequestError(f"Layer {self._layer} took a path on which the site {site!r} cannot be found.")

    def _on_call(self, call: Call) -> Any:
        if call.place not in self._places:
            return call.run()
        slots = {site: tap.slot for site, tap in self._taps.items() if tap.place == call.place}
        if "router" in slots:
            edit = partial(self._visit, "router")
            return reweighed(call, self._sites.experts, edit, runs_all=self._visitor.differentiates)
        target = call.arguments[0] if call.in_place else None
        for site, slot in slots.items():
            if slot is not None:
                call.arguments[slot] = self._visit_tap(site, call.arguments[slot])
        if call.in_place:  # what the visitor was shown, or has returned, must stay as it is
            call.arguments[0] = call.arguments[0].clone()
        result = call.run()
        for site, slot in slots.items():
            if slot is None:
                result = self._visit_tap(site, result)
        return result if target is None else target.copy_(result)

    def _visit_tap(self, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        if site == "queries":
            return self._visit_queries(tensor)
        if site in PAIR_SITES:
            rows = None if self._sites.uses_interface else self._rows(tensor.device)
            visit = self._visit_scores if site == "scores" else self._visit_weights
            return edit_rows(tensor, rows, visit, self._dtype)
        return self._visit(site, tensor, (self._sites.heads, -1) if site == "heads" else (-1,))

    def _visit(self, site: Site, tensor: torch.Tensor, shape: tuple[int, ...] = (-1,)) -> torch.Tensor:
        """`tensor` has one token's activations after another's, and those are shown in this `shape`."""
        if not self._is_due(site):
            return tensor
        values = tensor.reshape(self._tokens, *shape)
        edited = self._visitor.visit(site, self._layer, values)
        return tensor if edited is values else edited.reshape(tensor.shape).to(tensor.dtype)

    def _visit_by_head(self, site: Site, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` is [..., heads, tokens, dim]."""
        if site not in self.pending:
            return tensor
        by_token = tensor.flatten(0, -3).transpose(0, 1)
        edited = self._visit(site, by_token, by_token.shape[1:])
        return tensor if edited is by_token else edited.transpose(0, 1).reshape(tensor.shape)

    def _visit_queries(self, queries: torch.Tensor) -> torch.Tensor:
        scale = self._sites.query_scale
        if "queries" not in self.pending:
            return queries
        if queries.shape[-1] != self._sites.key_dim:  # a latent attention may have a way of its own to decode
            raise self._unknown("queries")
        if scale == 1:
            return self._visit_by_head("queries", queries)
        unscaled = queries.float() / scale
        edited = self._visit_by_head("queries", unscaled)
        return queries if edited is unscaled else (edited * scale).to(queries.dtype)

    def _visit_scores(self, scores: torch.Tensor) -> torch.Tensor:
        edited = self._visit_pairs("scores", self._visitor.score, scores)
        if edited is scores:
            return scores
        self._blind = edited.isneginf().all(-1, keepdim=True)
        return edited.masked_fill(self._blind, 0)  # or their softmax would be NaN

    def _visit_weights(self, weights: torch.Tensor) -> torch.Tensor:
        if self._blind is not None:
            weights = weights.masked_fill(self._blind, 0)
        return self._visit_pairs("attention", self._visitor.attend, weights)

    def _visit_pairs(
        self, site: Site, visit: Callable[..., torch.Tensor], pairs: torch.Tensor
    ) -> torch.Tensor:
        edited = visit(self._layer, pairs, self._columns(pairs.shape[-1])) if self._is_due(site) else pairs
        if edited is not pairs:
            changed = (edited != pairs).any(-1)
            self._changed = changed if self._changed is None else changed | self._changed
        return edited

    def _rows(self, device: torch.device) -> torch.Tensor:
        return torch.tensor(list(self._visitor.queries), dtype=torch.int64, device=device)

    def _columns(self, count: int) -> KeyColumns:
        """Rows are evicted only where attention goes through the interface. Elsewhere they are the latest."""
        stop = self._start + self._tokens
        positions = np.arange(max(0, stop - count), stop) if self._positions is None else self._positions
        if count != len(positions):
            raise RequestError(f"Layer {self._layer} chose among its keys in a way that cannot be followed.")
        return KeyColumns(
            positions[None], HeldRows(), [self._start + each for each in self._visitor.queries], 0
        )
