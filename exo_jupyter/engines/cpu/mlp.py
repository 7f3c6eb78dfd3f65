"""The MLP of a dense layer: one or two projections up, an activation, and one down."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from exo_jupyter.engines.cpu.loading.shapes import Kept, Shapes
from exo_jupyter.engines.cpu.loading.weights import ShardWeights
from exo_jupyter.engines.cpu.projection import projections
from exo_jupyter.engines.cpu.records import Kind, Operation, padded
from exo_jupyter.engines.cpu.spec import Mlp, MlpColumns, SiteColumns, linear_shapes
from exo_jupyter.protocol.model_spec import Portion


@dataclass(frozen=True, kw_only=True)
class DenseMlp(Mlp):
    up: tuple[str, ...]  # the gate and the other half, or one projection
    activation: Kind = Kind.SWIGLU  # or a GELU
    gated: bool = True  # then a single projection makes the gate, followed by the other half
    biased: frozenset[str] = frozenset()
    transposed: bool = False

    @property
    def matrices(self) -> int:
        return 2 + self.gated

    @property
    def working_columns(self) -> int:
        return padded(self.inner) * (1 + self.gated)

    @property
    def _is_fused(self) -> bool:
        return self.gated and len(self.up) == 1

    def shapes(self) -> Shapes:
        sizes = dict.fromkeys(self.up, (self.inner * (1 + self._is_fused), self.hidden))
        return linear_shapes(sizes | {self.down: (self.hidden, self.inner)}, self.biased, self.transposed)

    def operations(
        self, weights: ShardWeights, prefix: str, columns: MlpColumns
    ) -> Iterator[Operation | SiteColumns]:
        gate, width = columns.working, padded(self.inner)
        other = gate + (self.inner if self._is_fused else width)
        up, down = [f"{prefix}.{name}" for name in self.up], [f"{prefix}.{self.down}"]
        yield from projections(weights, up, columns.source, columns.rounded, gate, self.transposed)
        if self.activation is Kind.SWIGLU:
            yield Operation(Kind.SWIGLU, other, gate, width)
        else:
            yield Operation(self.activation, gate, gate, width)
            if self.gated:
                yield Operation(Kind.MULTIPLY, other, gate, width)
        yield SiteColumns("neurons", gate, (self.inner,))
        yield from projections(weights, down, gate, columns.rounded, columns.target, self.transposed)

    def narrowed(self, portion: Portion) -> "DenseMlp":
        once = {self.down} if portion.heads[0] else set()  # its results are summed, so one rank adds its bias
        return replace(self, inner=len(range(*portion.mlp)), biased=self.biased - once)

    def kept(self, portion: Portion) -> dict[str, Kept]:
        start, stop = portion.mlp
        halves = range(1 + self._is_fused)
        spans = tuple(range(half * self.inner + start, half * self.inner + stop) for half in halves)
        kept = {f"{self.down}.weight": Kept(int(not self.transposed), spans[:1])}
        for module in self.up:
            kept |= {f"{module}.weight": Kept(int(self.transposed), spans), f"{module}.bias": Kept(0, spans)}
        return kept
