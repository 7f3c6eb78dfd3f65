"""A shard as a list of operations, made once at load."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from exo_jupyter.engines.cache_format import group_size
from exo_jupyter.engines.cpu.loading.weights import ShardWeights
from exo_jupyter.engines.cpu.projection import projection, projections, rounded_width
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
from exo_jupyter.engines.cpu.spec import MlpColumns, Norms, SiteColumns, Spec
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site


class ProbePoint(NamedTuple):
    """When and where a site of one layer can be seen."""

    order: int  # among the shard's points
    operations: int  # those that have run by then
    columns: SiteColumns


class Columns:
    """Where each activation begins in a token's row. The residual stream comes first."""

    def __init__(self, spec: Spec, rounds: bool) -> None:
        hidden, inner = padded(spec.hidden), padded(max(mlp.inner for mlp in spec.mlps))
        step = PANEL if len(spec.layout.qkv) > 1 else 1  # each matrix begins a panel
        queries, keys = (padded(heads * spec.head_dim, step) for heads in (spec.heads, spec.kv_heads))
        self.normed = hidden
        self.update = self.normed + hidden  # a sublayer's output
        ropes, width = dict.fromkeys(filter(None, spec.ropes)), padded(spec.head_dim)
        self.rotations = {rope: self.update + hidden + index * width for index, rope in enumerate(ropes)}
        self.queries = self.update + hidden + len(ropes) * width
        self.keys = self.queries + queries
        self.values = self.keys + keys
        self.heads = padded(self.values + keys)
        self.mlp = self.queries  # attention is over by then
        working = max(mlp.working_columns for mlp in spec.mlps)
        self.rounded = max(self.heads + padded(queries), self.mlp + working)
        # An odd number of cache lines, so that a column does not crowd into one set of the cache.
        self.stride = (self.rounded + rounds * rounded_width(max(hidden, queries, inner))) | PANEL
        # The head has a table of its own, with only the rows whose logits are wanted.
        self.head_rounded = self.normed + hidden
        self.logits = self.head_rounded + rounds * rounded_width(hidden)
        self.head_stride = self.logits + padded(spec.vocab)


class Program:
    """Reads a shard's weights, and arranges the operations on them.

    In a tensor split, `spec` is the slice's, and `whole` the model's.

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
        whole: Spec | None = None,
    ) -> None:
        self._spec, self._weights, self._whole = spec, weights, whole
        self.first_layer, layout = layers.start, spec.layout
        self.columns = columns = Columns(spec, weights.rounds)
        keys, values = columns.keys - columns.queries, columns.values - columns.queries
        sizes = (spec.heads, spec.kv_heads, spec.head_dim)
        self.cache_bits, self.block_bytes = cache_bits, block_bytes(spec.head_dim, cache_bits)
        blocks = (cache_bits or 32, spec.head_dim // group_size(spec.head_dim), *self.block_bytes)
        numbers = (spec.epsilon, spec.query_scale, spec.score_cap)
        self.geometry = packed([Geometry(*sizes, keys, values, spec.interleaved, *numbers, *blocks)])
        self.embedding = weights.matrix([layout.embedding]) if layers.start == 0 else None
        self.positions = weights.matrix([layout.positions]) if self.embedding and spec.positions else None
        self.points: dict[tuple[Site, int], ProbePoint] = {}
        self._operations: list[Operation] = []
        if whole:
            self._operations += [self._sum(), self._add()]
        if layers.start == 0:
            self._mark(0, SiteColumns("embedding", 0, (spec.hidden,)))
        for index, layer in enumerate(layers):
            self._layer(layer, index)
        self.layers = packed(self._operations)
        self.head = packed(list(self._head())) if layers.stop == spec.n_layers else None

    def _layer(self, layer: int, index: int) -> None:
        spec, columns, layout = self._spec, self.columns, self._spec.layout
        prefix = f"{layout.layers}.{layer}"
        self._attention(prefix, layer, index, self._input(prefix, layout.attention_norms))
        self._finish_update(prefix, layout.attention_norms, "attention_output", layer)
        if spec.parallel:
            source = self._input(prefix, layout.mlp_norms)
            self._operations.append(self._add())
        else:
            self._operations.append(self._add())
            self._mark(layer, SiteColumns("residual_mid", 0, (spec.hidden,)))
            source = self._input(prefix, layout.mlp_norms)
        place = MlpColumns(source, columns.update, columns.mlp, columns.rounded)
        for each in spec.mlps[layer].operations(self._weights, prefix, place):
            if isinstance(each, SiteColumns):
                self._mark(layer, each)
            else:
                self._operations.append(each)
        self._finish_update(prefix, layout.mlp_norms, "mlp_output", layer)
        self._operations.append(self._add())
        self._mark(layer, SiteColumns("residual", 0, (spec.hidden,)))

    def _input(self, prefix: str, norms: Norms) -> int:
        """Prepare a sublayer's input, and return its column."""
        if not norms.before:
            return 0
        self._operations.append(self._norm(f"{prefix}.{norms.before}", 0, self.columns.normed))
        return self.columns.normed

    def _attention(self, prefix: str, layer: int, index: int, source: int) -> None:
        spec, columns, layout = self._spec, self.columns, self._spec.layout
        norms, rope = [f"{prefix}.{module}" for module in layout.head_norms], spec.ropes[layer]
        self._operations += [
            *self._project(prefix, layout.qkv, source, columns.queries),
            *self._wide_norms(prefix),
            Operation(
                Kind.STORE,
                columns.queries,
                width=rope.dims if rope else 0,
                weights=self._scales(*norms) if norms else 0,
                layer=index,
                rotation=columns.rotations[rope] if rope else 0,
            ),
        ]
        by_head, by_kv_head = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
        store = (Operation(Kind.STORE, columns.queries, layer=index),)  # with no second norm or rotation
        self._mark(layer, SiteColumns("queries", columns.queries, by_head))
        self._mark(layer, SiteColumns("keys", columns.keys, by_kv_head, redo=store))
        self._mark(layer, SiteColumns("values", columns.values, by_kv_head, redo=store))
        self._operations.append(
            Operation(Kind.ATTEND, columns.queries, columns.heads, layer=index, window=spec.windows[layer])
        )
        for site in PAIR_SITES:  # the pass keeps neither, so they are made again from the queries
            self._mark(layer, SiteColumns(site, columns.queries, by_head))
        self._mark(layer, SiteColumns("heads", columns.heads, by_head))
        self._operations += self._project(prefix, [layout.output], columns.heads, columns.update)

    def _wide_norms(self, prefix: str) -> list[Operation]:
        """Those of all queries and of all keys. Slices first add up their squares, as they do updates."""
        spec, columns, whole = self._spec, self.columns, self._whole
        places = ((columns.queries, spec.heads), (columns.keys, spec.kv_heads))
        norms = [
            Operation(Kind.NORM, column, column, heads * spec.head_dim, self._scales(f"{prefix}.{module}"))
            for module, (column, heads) in zip(spec.layout.wide_norms, places, strict=False)
        ]
        if not (whole and norms):
            return norms
        totals, share = list(enumerate(norms, columns.update)), spec.heads / whole.heads
        return [
            *(Operation(Kind.MEAN_SQUARE, n.source, total, n.width, factor=share) for total, n in totals),
            self._sum(),
            *(norm._replace(kind=Kind.SLICE_NORM, source=total) for total, norm in totals),
        ]

    def _finish_update(self, prefix: str, norms: Norms, site: Site, layer: int) -> None:
        """Turn a sublayer's output into what is added to the residual stream."""
        spec, update = self._spec, self.columns.update
        if self._whole:
            self._operations.append(self._sum())
        if norms.after:
            self._operations.append(self._norm(f"{prefix}.{norms.after}", update, update))
        if spec.update_scale != 1:
            self._operations.append(
                Operation(Kind.SCALE, update, update, spec.hidden, factor=spec.update_scale)
            )
        self._mark(layer, SiteColumns(site, update, (spec.hidden,)))

    def _head(self) -> Iterator[Operation]:
        spec, columns, logits = self._spec, self.columns, self.columns.logits
        head = self.embedding if spec.tied and self.embedding else self._weights.matrix([spec.head])
        yield self._norm(spec.layout.final_norm, 0, columns.normed)
        yield from projection(head.as_head(), columns.normed, columns.head_rounded, logits)
        yield Operation(
            Kind.ADAPT, columns.normed, logits, 1, first=[*self._weights.matrices].index(spec.head)
        )
        if spec.logit_scale != 1:
            yield Operation(Kind.SCALE, logits, logits, spec.vocab, factor=spec.logit_scale)
        if spec.logit_cap:
            yield Operation(Kind.CAP, logits, logits, padded(spec.vocab), factor=spec.logit_cap)

    def _sum(self) -> Operation:
        return Operation(Kind.SUM, self.columns.update, width=padded(self._spec.hidden))

    def _add(self) -> Operation:
        return Operation(Kind.ADD, self.columns.update, 0, padded(self._spec.hidden))

    def _mark(self, layer: int, columns: SiteColumns) -> None:
        self.points[columns.site, layer] = ProbePoint(len(self.points), len(self._operations), columns)

    def _norm(self, module: str, source: int, target: int) -> Operation:
        norm = Operation(Kind.NORM, source, target, self._spec.hidden, self._scales(module))
        if not self._spec.centred:
            return norm
        return norm._replace(kind=Kind.LAYER_NORM, bias=address(self._weights.vector([f"{module}.bias"])))

    def _scales(self, *norms: str) -> int:
        """The address of these norms' weights, end to end."""
        scales = self._weights.vector([f"{module}.weight" for module in norms], multiple=1)
        if self._spec.norm_offset:
            scales += self._spec.norm_offset
        return address(scales)

    def _project(self, prefix: str, names: Sequence[str], source: int, target: int) -> Iterator[Operation]:
        modules, transposed = [f"{prefix}.{name}" for name in names], self._spec.layout.transposed
        return projections(self._weights, modules, source, self.columns.rounded, target, transposed)
