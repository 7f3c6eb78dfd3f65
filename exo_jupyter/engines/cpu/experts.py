"""A mixture of experts as a layer's MLP: its tensors, its operations, and the memory that they work in."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from exo_jupyter.engines.cpu.loading.shapes import Kept, Shapes
from exo_jupyter.engines.cpu.loading.weights import Matrix, ShardWeights
from exo_jupyter.engines.cpu.projection import projection, rounded_width
from exo_jupyter.engines.cpu.records import (
    GROUP_ROWS,
    PANEL,
    ExpertGroup,
    ExpertMatrix,
    Kind,
    Mixture,
    Operation,
    address,
    aligned_zeros,
    dtype_of,
    packed,
    padded,
)
from exo_jupyter.engines.cpu.spec import Mlp, MlpColumns, SiteColumns
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.model_spec import Portion

EACH = "{}"  # in a name, the place of an expert's number


@dataclass(frozen=True, kw_only=True)
class ExpertMlp(Mlp):
    """A router takes a softmax over the experts, and each token runs through the best. Each is a SwiGLU."""

    experts: int
    chosen: int  # for each token
    normalised: bool  # whether the shares of the chosen ones are scaled to add up to 1
    router: str  # a module
    # An expert's tensor is HOLDER.MODULE.SUFFIX. Unless the holder has EACH, all experts are stacked in it.
    holder: str
    up: tuple[str, ...]  # the gate and the other half, or one stack with each gate above its other half
    suffix: str = ".weight"

    @property
    def matrices(self) -> int:
        return 3 * self.experts

    @property
    def working_columns(self) -> int:
        return padded(
            self.experts
        )  # the router's scores, then its shares; the experts work in an ExpertTable

    def shapes(self) -> Shapes:
        stack = () if EACH in self.holder else (self.experts,)
        pair = () if len(self.up) == 2 else (2,)
        return (
            {f"{self.router}.weight": (self.experts, self.hidden)}
            | dict.fromkeys(self._tensors(*self.up), (*stack, *pair, self.inner, self.hidden))
            | dict.fromkeys(self._tensors(self.down), (*stack, self.hidden, self.inner))
        )

    def operations(
        self, weights: ShardWeights, prefix: str, columns: MlpColumns
    ) -> Iterator[Operation | SiteColumns]:
        router = weights.matrix([f"{prefix}.{self.router}.weight"])
        places = chain.from_iterable(map(self._places, range(self.experts)))
        matrices = [_record(weights.matrix([f"{prefix}.{name}"], index=index)) for name, index in places]
        listed, (gate, _, down) = weights.hold(packed(matrices)), matrices[:3]
        yield from projection(router, columns.source, columns.rounded, columns.working)
        yield Operation(Kind.ROUTE, columns.working, width=padded(self.experts))
        experts = (
            Operation(Kind.GROUP, 0),
            Operation(Kind.EXPERTS_UP, columns.source, 0, padded(self.inner), listed, gate.lines),
            Operation(Kind.EXPERTS_DOWN, 0, 0, padded(self.hidden), listed, down.lines),
            Operation(Kind.MIX, 0, columns.target, padded(self.hidden)),
        )
        yield from experts
        # An edit may change how many experts a token has, so such tokens leave the batch to run them again.
        yield SiteColumns("router", columns.working, (self.experts,), redo=experts)

    def narrowed(self, portion: Portion) -> "ExpertMlp":
        """Every rank has the router and a slice of each expert, so all have the same work for any token."""
        return replace(self, inner=len(range(*portion.mlp)))

    def kept(self, portion: Portion) -> dict[str, Kept]:
        spans = (range(*portion.mlp),)
        outputs = dict.fromkeys(self._tensors(*self.up), Kept(0, spans))
        return outputs | dict.fromkeys(self._tensors(self.down), Kept(1, spans))

    def _tensor(self, module: str, expert: int) -> str:
        return f"{self.holder.format(expert)}.{module}{self.suffix}"

    def _tensors(self, *modules: str) -> list[str]:
        experts = range(self.experts if EACH in self.holder else 1)
        return [self._tensor(module, expert) for expert in experts for module in modules]

    def _places(self, expert: int) -> Iterator[tuple[str, int]]:
        """For an expert's gate, its other half and its way down: the tensor, and the place in its stack."""
        index = 0 if EACH in self.holder else expert
        for half in range(2):
            if len(self.up) == 2:
                yield self._tensor(self.up[half], expert), index
            else:
                yield self._tensor(self.up[0], expert), 2 * index + half
        yield self._tensor(self.down, expert), index


def _record(matrix: Matrix) -> ExpertMatrix:
    panels, storage = matrix.panels, matrix.storage
    return ExpertMatrix(
        address(panels), panels[0].nbytes, panels.shape[1], matrix.depth, storage.code, storage.rounds
    )


class ExpertTable:
    """The working memory of a shard's experts, for steps of up to `tokens`. Unused pages cost nothing.

    Attributes:
        address: Of the kernels' Mixture.
    """

    def __init__(self, mlp: ExpertMlp, tokens: int, threads: int) -> None:
        hidden, inner, rows = padded(mlp.hidden), padded(mlp.inner), tokens * mlp.chosen
        # Odd numbers of cache lines, as in the table of tokens.
        stride = (inner + max(inner, hidden)) | PANEL
        input_stride = max(hidden, rounded_width(max(hidden, inner))) | PANEL
        self._arrays = {
            "choices": np.zeros(rows, np.int32),
            "shares": np.zeros(rows, np.float32),
            "tokens": np.zeros(rows, np.int32),
            "counts": np.zeros(mlp.experts, np.int32),
            "order": np.zeros(mlp.experts, np.int32),
            "groups": np.zeros(mlp.experts + rows // GROUP_ROWS, dtype_of(ExpertGroup)),
            "n_groups": np.zeros(1, np.int64),
            "table": aligned_zeros(rows, stride),
            "inputs": aligned_zeros(threads, GROUP_ROWS, input_stride),
        }
        sizes = (mlp.experts, mlp.chosen, mlp.normalised, stride, inner, input_stride)
        self._record = packed([Mixture(*sizes, **{name: address(a) for name, a in self._arrays.items()})])
        self.address = address(self._record)

    @classmethod
    def choosing(cls, mlp: ExpertMlp, shares: Floats, threads: int) -> "ExpertTable":
        """As ROUTE would leave it, had it given these [tokens, experts]. All tokens have equally many."""
        tokens, experts = np.nonzero(shares)
        table = cls(replace(mlp, chosen=len(experts) // len(shares)), len(shares), threads)
        table._arrays["choices"][:], table._arrays["shares"][:] = experts, shares[tokens, experts]
        return table
