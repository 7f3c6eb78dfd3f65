"""Records what each layer computes in one pass over a few tokens, for `probe_sites` to judge."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache

from exo_jupyter.engines.torch.attention import AttentionCall, intercepted
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers
from exo_jupyter.engines.torch.mock_weights import mock_weights
from exo_jupyter.engines.torch.probes.graph import Graph, Node, tensors
from exo_jupyter.engines.torch.probes.routing import count_experts
from exo_jupyter.engines.torch.probes.watcher import EAGER, MODULE, Call, Watcher, by_slot, redirected

TOKENS = 7  # which no other axis is likely to have

Rows = tuple[Node, Node]  # keys and values, as a cache returned them


class Interface(NamedTuple):
    """A call through transformers' interface for attention functions."""

    query: Node
    output: Node


@dataclass
class LayerRun:
    """One call of one layer. Lists are in the order of the calls."""

    given: Node  # its first tensor
    results: list[Node] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    matrices: list[Node] = field(default_factory=list)  # the outputs of the modules that have one
    mixtures: dict[Node, int] = field(
        default_factory=dict
    )  # those of routed experts, with how many there are
    fetched: list[Rows] = field(default_factory=list)
    interfaces: list[Interface] = field(default_factory=list)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)


def record_layers(model: Model, layers: range) -> dict[int, LayerRun]:
    """Run a skeleton on mock weights. Of `layers`, those that it does not call are left out."""
    recorder, modules = _Recorder(), decoder_layers(model)
    with mock_weights(model), intercepted(recorder), ExitStack() as stack:
        for index in layers:
            call = partial(recorder.call_layer, index, modules[index])
            stack.enter_context(redirected(modules[index], MODULE, call))
        model(input_ids=torch.arange(TOKENS)[None] + 1, use_cache=True)
    return recorder.runs


class _Recorder:
    def __init__(self) -> None:
        self.runs: dict[int, LayerRun] = {}
        self._graph = Graph()  # of all layers, since one may read another's keys
        self._current: tuple[nn.Module, LayerRun, Watcher] | None = None

    def call_layer(self, index: int, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments = by_slot(args, kwargs)
        run = self.runs[index] = LayerRun(self._graph.put(Node(next(tensors(arguments)))))
        watcher = Watcher(partial(self._note_call, layer, run))
        self._current, run.counts = (layer, run, watcher), watcher.counts
        with ExitStack() as stack:
            for cache in _caches(arguments):
                stack.enter_context(redirected(cache, "update", partial(self._note_update, run, watcher)))
            with watcher.watching(layer):
                result = forward(*args, **kwargs)
        self._current = None
        run.results = [self._graph[each] for each in tensors(result)]
        return result

    def storing(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return keys, values

    def attend(self, call: AttentionCall) -> torch.Tensor:
        if self._current is None:
            return call.eager()[0]
        _, run, watcher = self._current
        query = self._graph[call.query]
        with watcher.within(EAGER):
            output, _ = call.eager()
        run.interfaces.append(Interface(query, self._graph[output]))
        return output

    def _note_call(self, layer: nn.Module, run: LayerRun, call: Call) -> Any:
        if call.place.name != MODULE:
            result, nodes = self._graph.record(call)
            run.nodes += nodes
            return result
        module = layer.get_submodule(call.place.path)
        experts = count_experts(module, call)
        if not experts and not _is_matrix(module):
            return call.run()
        result, nodes = self._graph.record(call)  # one node, whatever the module does inside
        run.nodes += nodes
        if experts:
            run.mixtures |= dict.fromkeys(nodes, experts)
        else:
            run.matrices += nodes
        return result

    def _note_update(self, run: LayerRun, watcher: Watcher, update: Any, /, *args: Any, **kwargs: Any) -> Any:
        stored = [(slot, self._graph[each]) for slot, each in enumerate(tensors(by_slot(args, kwargs)))]
        with watcher.within(None):
            fetched = [each.clone() for each in update(*args, **kwargs)]
        keys, values = (self._graph.put(Node(each, operands=stored)) for each in fetched)
        run.fetched.append((keys, values))
        return keys.tensor, values.tensor


def _caches(arguments: Mapping[Any, Any]) -> Iterator[Cache]:
    found = (getattr(each, "self_attention_cache", each) for each in arguments.values())
    yield from {id(each): each for each in found if isinstance(each, Cache)}.values()


def _is_matrix(module: nn.Module) -> bool:
    return getattr(getattr(module, "weight", None), "ndim", 0) == 2
