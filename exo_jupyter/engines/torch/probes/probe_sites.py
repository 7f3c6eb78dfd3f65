"""Where each site of a layer lies, judged from the graph of a dry run. No module is known by its name."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from msgspec.structs import replace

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
from exo_jupyter.engines.torch.dataflow import Dataflow
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.engines.torch.probes.attention import widened
from exo_jupyter.engines.torch.probes.graph import REARRANGING, RESHAPING, Node, Tap
from exo_jupyter.engines.torch.probes.recording import TOKENS, Interface, LayerRun, record_layers
from exo_jupyter.engines.torch.probes.watcher import EAGER
from exo_jupyter.protocol.model_spec import ENGINE_SITES, PAIR_SITES, LayerFacts, Site

_PRODUCTS = ("matmul", "bmm", "baddbmm")
_OWN_SCORES = "it computes its scores in a way of its own"


@dataclass
class ProbeSites(LayerSites):
    """The places of one layer's sites. Those at its ends, its cache and the interface need none."""

    taps: dict[Site, Tap] = field(default_factory=dict)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # of the calls, by which taps are found
    uses_interface: bool = False  # whether it attends through transformers' interface
    query_scale: float = 1.0  # by which the queries have been multiplied where they are tapped

    def added_to(self, facts: LayerFacts) -> LayerFacts:
        """What the cache knows of the layer, with these sizes and refusals."""
        sizes = {name: getattr(self, name) for name in ("heads", "head_dim", "key_dim", "neurons", "experts")}
        return replace(facts, hidden=self.hidden or facts.hidden, unserved=self.unserved, **sizes)


def find_sites(model: Model, flow: Dataflow, layout: CacheLayout, layers: range) -> dict[int, ProbeSites]:
    """Run a skeleton. A layer is judged alone, whatever `layers` is."""
    if not flow.in_order:
        return dict.fromkeys(layers, _closed(NOT_IN_ORDER))
    try:
        runs = record_layers(model, layers)
        judged = {layer: _Judge(runs, layer, layout).judge() for layer in runs}
    except Exception as error:  # such a model still generates
        reason = f"its code could not be followed ({type(error).__name__}: {error})"
        return dict.fromkeys(layers, _closed(reason))
    for sites in () if flow.head_is_rowwise else judged.values():
        sites.refuse(["residual_mid", "residual"], NOT_ONE_VECTOR)
    return {layer: judged.get(layer) or _closed("text passes it by") for layer in layers}


def _closed(reason: str) -> ProbeSites:
    return ProbeSites(unserved=dict.fromkeys(ENGINE_SITES, reason))


class _Attention(NamedTuple):
    softmax: Node
    output: Node  # the product of the weights and the values


class _Term(NamedTuple):
    """Something that is added to the residual stream."""

    node: Node
    tap: Tap
    state: int  # the index of the stream's state that it is added to


class _Judge:
    """Finds the sites of one layer."""

    def __init__(self, runs: Mapping[int, LayerRun], layer: int, layout: CacheLayout) -> None:
        self._runs, self._run, self._layer = runs, runs[layer], layer
        slots = [slot for slot in layout.slots.values() if layer in slot.writers]
        self._is_recurrent = any(slot.recurrent or slot.is_own for slot in slots)
        self._has_rows = any(slot.has_rows for slot in slots)  # only then does our cache see them stored
        self._sites = ProbeSites(hidden=self._run.given.tensor.shape[-1], counts=self._run.counts)

    def judge(self) -> ProbeSites:
        run, sites = self._run, self._sites
        attentions = [found for node in run.nodes if (found := _as_attention(node))]
        if len(attentions) == 1:
            self._find_attention(attentions[0])
        else:
            has_keys = bool(run.fetched or run.interfaces)
            sites.refuse_attention(len(attentions), has_keys=has_keys, is_recurrent=self._is_recurrent)
        if not _is_stream(run.given):
            sites.refuse(["embedding", "residual", *OUTPUT_SITES], NOT_ONE_VECTOR)
        if not _is_stream(run.results[0]):
            sites.refuse(["residual", *OUTPUT_SITES], NOT_ONE_VECTOR)
        states, terms = self._follow_stream()
        if not terms:
            sites.refuse(OUTPUT_SITES, NOT_ADDED)
        outputs = self._around(attentions[0], states, terms) if attentions else self._in_order(terms)
        sites.taps |= {site: term.tap for site, term in outputs.items()}
        sites.refuse_without(list(outputs))
        if "mlp_output" not in sites.unserved:
            self._find_mlp(outputs["mlp_output"], states)
        return sites

    def _find_attention(self, attention: _Attention) -> None:
        sites, interfaces = self._sites, self._run.interfaces
        sites.heads = attention.softmax.tensor.shape[:-2].numel()
        sites.uses_interface = attention.softmax.place.path == EAGER
        if len(interfaces) != sites.uses_interface:
            sites.refuse(ATTENTION_SITES, "its attention is of the model's own kind")
            return
        self._find_heads(attention)
        scores, interface = _scores(attention.softmax), next(iter(interfaces), None)
        self._find_pairs(attention, scores, interface)
        nearby = [node for node in self._run.nodes if node.place.path == attention.softmax.place.path]
        products = scores.reads([node for node in nearby if node.name in _PRODUCTS])
        if len(products) == 1:
            product = products.pop()
            self._find_queries(product, scores, interface)
            self._find_rows(attention, product)
        else:
            sites.refuse(["queries", *ROW_SITES], _OWN_SCORES)

    def _find_heads(self, attention: _Attention) -> None:
        sites, width = self._sites, attention.output.tensor.shape[-1]
        first = next((each for each in self._run.matrices if attention.output in each.ancestors()), None)
        products = [
            node for node in self._run.nodes if node.name in (*_PRODUCTS, "linear", "addmm", "einsum")
        ]
        if (
            first is None
            or attention.output not in first.operand(0).reads(products)
            or _width(first.operand(0)) != sites.heads * width
        ):
            sites.refuse(["values", "heads"], NO_PROJECTION)
        else:
            sites.projection, sites.head_dim, sites.taps["heads"] = first.place.path, width, first.tap(0)

    def _find_pairs(self, attention: _Attention, scores: Node, interface: Interface | None) -> None:
        sites = self._sites
        sites.taps |= {"scores": Tap(scores.place), "attention": attention.output.tap(0)}
        if scores.tensor.shape[-2:] != (TOKENS, TOKENS) or self._appends_keys(scores):
            sites.refuse(PAIR_SITES, "it does not attend to one key for each token")
        elif not widened(scores.tensor).triu(1).isinf().sum(-1).eq(torch.arange(TOKENS).flip(0)).all():
            sites.refuse(PAIR_SITES, "it masks its scores in a way of its own")
        elif interface and scores.place.path != EAGER:
            sites.refuse(PAIR_SITES, _OWN_SCORES)
        elif interface and interface.output.source(REARRANGING) is not attention.output:
            sites.refuse(["attention"], "it scales the outputs of its heads, in place of their weights")

    def _appends_keys(self, scores: Node) -> bool:
        """DeepSeek V4 adds compressed keys to its cache's, and has none yet in a dry run."""
        rows = [each for pair in self._run.fetched for each in pair]
        joins = (node for node in scores.ancestors(rows) if node.name == "cat" and node.reads(rows))
        return any(not each.tensor.numel() for node in joins for _, each in node.operands)

    def _find_rows(self, attention: _Attention, product: Node) -> None:
        """What the cache returns must be what attention uses."""
        sites, fetched = self._sites, self._run.fetched
        keys, values = (each.operand(-1).source(REARRANGING) for each in (product, attention.output))
        donors = (layer for layer, run in self._runs.items() if any(keys is rows[0] for rows in run.fetched))
        sites.key_layer = next(donors, None)
        if sites.key_layer not in (None, self._layer):
            sites.refuse(ROW_SITES, f"it reads the keys and values of layer {sites.key_layer}")
        elif len(fetched) != 1 or not self._has_rows:
            sites.refuse(ROW_SITES, "it fills its cache in a way of its own")
        elif any(each.reads(fetched[0]) for each in keys.reads(self._run.matrices)):
            sites.refuse(ROW_SITES, LATENT)
        else:
            widths = sites.key_dim, sites.head_dim
            for site, used, rows, width in zip(ROW_SITES, (keys, values), fetched[0], widths, strict=True):
                if used is not rows or rows.tensor.shape[-1] != width:
                    sites.refuse([site], f"it changes its {site} between its cache and its attention")

    def _find_queries(self, product: Node, scores: Node, interface: Interface | None) -> None:
        sites, queries = self._sites, product.operand(-2)
        shape = queries.tensor.shape
        if (shape[:-2].numel(), shape[-2]) != (sites.heads, TOKENS) or (
            interface and queries.source() is not interface.query.source()
        ):
            sites.refuse(["queries", "keys"], _OWN_SCORES)
            return
        sites.key_dim = shape[-1]
        if not interface:
            sites.taps["queries"] = product.tap(-2)
        later = (node for node in scores.ancestors([product]) if product in node.ancestors([product]))
        if product.name != "baddbmm" and all(_factor(node) == 1 for node in later):
            sites.query_scale = _factor(queries.source(REARRANGING)) or 1  # OPT scales them beforehand

    def _follow_stream(self) -> tuple[list[Node], list[_Term]]:
        """The stream as the layer is given it and after each addition, and what is added. Found backwards."""
        given, node = self._run.given, self._run.results[0].source()
        if node.name == "mul" and len(node.operands) == 2 and given not in node.operand(1).ancestors():
            node = node.operand(0).source()  # Gemma 4 scales the whole sum
        additions = _additions(node, given) or []
        terms = [_Term(each.operand(at), each.tap(at), state) for state, (each, at) in enumerate(additions)]
        return [given, *(each for each, _ in additions)], terms

    def _in_order(self, terms: list[_Term]) -> dict[Site, _Term]:
        if self._is_recurrent and len(terms) <= 2:
            return dict(zip(OUTPUT_SITES, terms, strict=False))
        return {"mlp_output": terms[0]} if len(terms) == 1 else {}

    def _around(self, attention: _Attention, states: list[Node], terms: list[_Term]) -> dict[Site, _Term]:
        """The MLP's output is the next that is added after the attention's, or else the one beside it."""

        def is_attended(term: _Term) -> bool:
            return attention.output in term.node.reads([attention.output, *states])

        first = next(filter(is_attended, terms), None)
        if first is None or (self._is_recurrent and not self._is_projected(first, states)):
            return {}
        others, total = terms[first.state + 1 :], first.node.source()
        if _is_sum(total):  # side by side, as in GPT-J
            parts = [_Term(total.operand(at), total.tap(at), first.state) for at in range(2)]
            beside, attended = sorted(parts, key=is_attended)
            if not is_attended(beside) and beside.node.reads(states):
                first, others = attended, [*others, beside]
        return dict(zip(OUTPUT_SITES, [first, *others], strict=False))

    def _is_projected(self, term: _Term, states: list[Node]) -> bool:
        """Whether the term comes straight from attention's projection. Zamba's goes on to its mixer."""
        last = term.node.reads([*self._run.matrices, *states])
        return any(each.place.path == self._sites.projection for each in last)

    def _find_mlp(self, output: _Term, states: list[Node]) -> None:
        sites, run = self._sites, self._run
        if output.state and output.node.reads(states) == {states[output.state]}:
            sites.taps["residual_mid"] = Tap(states[output.state].place)
        else:
            sites.refuse(["residual_mid"], SIDE_BY_SIDE)
        last = output.node.reads([*run.matrices, *states])
        if run.mixtures:
            sites.refuse(["neurons"], "its MLP is a mixture of experts")
            mixture, sites.experts = next(iter(run.mixtures.items()))
            sites.taps["router"] = Tap(mixture.place)
            is_used = mixture in output.node.ancestors(states)
            if len(run.mixtures) > 1 or not is_used or len(mixture.operand(1).tensor) != TOKENS:
                sites.refuse(["router"], NOT_WEIGHED)
        elif len(last) == 1 and (down := last.pop()) in run.matrices and _width(down.operand(0)):
            sites.down_projection, sites.neurons = down.place.path, _width(down.operand(0))
            sites.taps["neurons"] = down.tap(0)
            sites.refuse(["router"], "its MLP has no experts")
        else:
            sites.refuse(MLP_SITES, "its MLP is of the model's own kind")


def _as_attention(node: Node) -> _Attention | None:
    """Attention is a product whose first factor is a softmax, less any columns of sinks."""
    if node.name not in ("matmul", "bmm") or node.operand(0).tensor.ndim < 3:
        return None
    softmax = node.operand(0).source(RESHAPING | {"getitem"})
    return _Attention(softmax, node) if softmax.name == "softmax" else None


def _scores(softmax: Node) -> Node:
    """What a softmax takes, before each row's maximum is subtracted and sinks are appended."""
    node = softmax.operand(0).source()
    if node.name == "sub" and node.operand(-1).name in ("max", "amax"):
        node = node.operand(0)
    return node.source(RESHAPING | {"cat"})


def _additions(node: Node, start: Node) -> list[tuple[Node, int]] | None:
    """The sums by which `start` became `node`, each with the index of the operand that it adds."""
    if node is start:
        return []
    ways = [(_additions(node.operand(at).source(), start), at) for at in range(2 if _is_sum(node) else 0)]
    found = [[*earlier, (node, 1 - at)] for earlier, at in ways if earlier is not None]
    return found[0] if len(found) == 1 else None


def _factor(node: Node) -> float | None:
    """By which a call multiplies: 1 if it is no product or quotient, and None if it is a tensor."""
    if node.name not in ("mul", "div"):
        return 1
    return node.number and (node.number if node.name == "mul" else 1 / node.number)


def _is_sum(node: Node) -> bool:
    return node.name == "add" and _width(node.operand(0)) == _width(node.operand(1)) > 0


def _is_stream(node: Node) -> bool:
    return bool(node.tensor.shape[:-1] == (1, TOKENS))


def _width(node: Node) -> int:
    """Of a tensor that has one vector for each token; otherwise 0."""
    shape = node.tensor.shape
    return int(shape[-1]) if shape and shape[:-1].numel() == TOKENS else 0
