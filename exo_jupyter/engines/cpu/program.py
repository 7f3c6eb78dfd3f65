"""A shard as a list of operations, made once at load."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from exo_jupyter.engines.cache_format import group_size
from exo_jupyter.engines.cpu.loading.weights import ShardWeights
from exo_jupyter.engines.cpu.projection import projection, rounded_width
from exo_jupyter.engines.cpu.records import (
    PANEL,
    Geometry,
    Kind,
    Operation,
    address,
    block_bytes,
    packed,
    padded,
)
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.model_spec import Site


class ProbePoint(NamedTuple):
    """Where a site can be seen."""

    operations: int  # those that have run by then
    column: int
    shape: tuple[int, ...]  # for one token


class Columns:
    """Where each activation begins in a token's row. The residual stream comes first."""

    def __init__(self, spec: Spec, is_quantised: bool) -> None:
        hidden, inner = padded(spec.hidden), padded(spec.intermediate)
        step = PANEL if len(spec.layout.qkv) > 1 else 1  # each matrix begins a panel
        queries, keys = (padded(heads * spec.head_dim, step) for heads in (spec.heads, spec.kv_heads))
        self.normed = hidden
        self.update = self.normed + hidden  # a sublayer's output
        self.rotation = self.update + hidden
        self.queries = self.rotation + padded(spec.head_dim)
        self.keys = self.queries + queries
        self.values = self.keys + keys
        self.heads = padded(self.values + keys)
        self.gate = self.queries  # attention is over by then
        self.up = self.gate + inner
        self.rounded = max(self.heads + padded(queries), self.gate + inner * len(spec.layout.up))
        # An odd number of cache lines, so that a column does not crowd into one set of the cache.
        self.stride = (self.rounded + is_quantised * rounded_width(max(hidden, queries, inner))) | PANEL
        # The head has a table of its own, with only the rows whose logits are wanted.
        self.head_rounded = self.normed + hidden
        self.logits = self.head_rounded + is_quantised * rounded_width(hidden)
        self.head_stride = self.logits + padded(spec.vocab)


class Program:
    """Reads a shard's weights, and arranges the operations on them.

    Attributes:
        layers: From the residual stream to the residual stream. A slice's first adds an update to it.
        points: For each site and layer, in the model's order.
        embedding: On the first shard.
        positions: On the first shard, if the model has learned them.
        head: On the last shard: from the residual stream to logits.
    """

    def __init__(
        self,
        spec: Spec,
        layers: range,
        weights: ShardWeights,
        cache_bits: int | None,
        *,
        is_slice: bool = False,
    ) -> None:
        self._spec, self._weights, self._is_slice = spec, weights, is_slice
        self.first_layer, layout = layers.start, spec.layout
        self.columns = columns = Columns(spec, weights.is_quantised)
        keys, values = columns.keys - columns.queries, columns.values - columns.queries
        sizes = (spec.heads, spec.kv_heads, spec.head_dim)
        self.cache_bits, self.block_bytes = cache_bits, block_bytes(spec.head_dim, cache_bits)
        blocks = (cache_bits or 32, spec.head_dim // group_size(spec.head_dim), *self.block_bytes)
        self.geometry = packed([Geometry(*sizes, keys, values, spec.interleaved, spec.epsilon, *blocks)])
        self.embedding = weights.matrix([layout.embedding]) if layers.start == 0 else None
        self.positions = weights.matrix([layout.positions]) if self.embedding and spec.positions else None
        self.points: dict[tuple[Site, int], ProbePoint] = {}
        self._operations: list[Operation] = []
        if is_slice:
            self._operations += [self._sum(), self._add()]
        if layers.start == 0:
            self._mark("embedding", 0, 0, spec.hidden)
        for index, layer in enumerate(layers):
            self._attention(layer, index)
            self._mlp(layer)
        self.layers = packed(self._operations)
        self.head = None
        if layers.stop == spec.n_layers:
            head = self.embedding if spec.tied and self.embedding else weights.matrix([spec.head])
            product = projection(head, columns.normed, columns.head_rounded, columns.logits)
            self.head = packed([self._norm(layout.final_norm), *product])

    def _attention(self, layer: int, index: int) -> None:
        spec, columns, layout = self._spec, self.columns, self._spec.layout
        prefix = f"{layout.layers}.{layer}"
        norms = [f"{prefix}.{module}.weight" for module in layout.head_norms]
        self._operations += [
            self._norm(f"{prefix}.{layout.attention_norm}"),
            *self._project(prefix, layout.qkv, columns.normed, columns.queries),
            Operation(
                Kind.STORE,
                columns.queries,
                weights=address(self._weights.vector(norms, multiple=1)) if norms else 0,
                layer=index,
                rotation=columns.rotation if spec.rotates[layer] else -1,
            ),
            Operation(Kind.ATTEND, columns.queries, columns.heads, layer=index, window=spec.windows[layer]),
        ]
        self._mark("attention", layer, columns.queries, spec.heads * spec.head_dim)  # what it is made from
        self._mark("heads", layer, columns.heads, spec.heads, spec.head_dim)
        self._operations += self._project(prefix, [layout.output], columns.heads, columns.update)
        self._add_update("attention_output", layer)

    def _mlp(self, layer: int) -> None:
        spec, columns, layout = self._spec, self.columns, self._spec.layout
        prefix, activation = f"{layout.layers}.{layer}", Kind.SWIGLU if len(layout.up) > 1 else Kind.GELU
        self._operations += [
            self._norm(f"{prefix}.{layout.mlp_norm}"),
            *self._project(prefix, layout.up, columns.normed, columns.gate),
            Operation(activation, columns.up, columns.gate, padded(spec.intermediate)),
            *self._project(prefix, [layout.down], columns.gate, columns.update),
        ]
        self._add_update("mlp_output", layer)
        self._mark("residual", layer, 0, spec.hidden)

    def _add_update(self, site: Site, layer: int) -> None:
        if self._is_slice:
            self._operations.append(self._sum())
        self._mark(site, layer, self.columns.update, self._spec.hidden)
        self._operations.append(self._add())

    def _sum(self) -> Operation:
        return Operation(Kind.SUM, self.columns.update, width=padded(self._spec.hidden))

    def _add(self) -> Operation:
        return Operation(Kind.ADD, self.columns.update, 0, padded(self._spec.hidden))

    def _mark(self, site: Site, layer: int, column: int, *shape: int) -> None:
        self.points[site, layer] = ProbePoint(len(self._operations), column, shape)

    def _norm(self, module: str) -> Operation:
        scales = address(self._weights.vector([f"{module}.weight"]))
        norm = Operation(Kind.NORM, 0, self.columns.normed, self._spec.hidden, scales)
        if not self._spec.centred:
            return norm
        return norm._replace(kind=Kind.LAYER_NORM, bias=address(self._weights.vector([f"{module}.bias"])))

    def _project(self, prefix: str, names: Sequence[str], source: int, target: int) -> Iterator[Operation]:
        """Projections of one input to adjacent columns. Neighbours of one storage become one matrix."""
        weights, transposed = self._weights, self._spec.layout.transposed
        modules = [f"{prefix}.{name}" for name in names]
        for _, neighbours in groupby(modules, lambda module: weights.storage(f"{module}.weight", transposed)):
            fused = list(neighbours)
            matrix = weights.matrix([f"{module}.weight" for module in fused], transposed)
            bias = 0
            if f"{fused[0]}.bias" in weights:
                bias = address(weights.vector([f"{module}.bias" for module in fused]))
            yield from projection(matrix, source, self.columns.rounded, target, bias)
            target += len(matrix.panels) * PANEL
