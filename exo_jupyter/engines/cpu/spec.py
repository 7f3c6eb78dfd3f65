"""Describes a decoder for the `cpu` engine: its sizes, its RoPE, and where its tensors are."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.adapter import Place
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.cpu.loading.packing import Packing, packings
from exo_jupyter.engines.cpu.loading.shapes import Kept, Shapes
from exo_jupyter.engines.cpu.loading.weights import ShardWeights
from exo_jupyter.engines.cpu.records import Operation
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.model_spec import Portion, Site

_Doubles = NDArray[np.float64]
_BLOCK, _KEPT_BLOCKS = 32, 128
MAX_HEAD_DIM = 4096  # so that a mistyped config cannot exhaust the memory


@dataclass(frozen=True, eq=False)
class Rotations:
    frequencies: Floats  # for each pair that turns, in radians for each position
    amplitude: float  # of the cosines and sines

    @property
    def dims(self) -> int:
        """How many of a head's dimensions turn. They are its first."""
        return 2 * len(self.frequencies)

    def at(self, positions: NDArray[np.int64]) -> _Doubles:
        """[positions, dims]: the cosines, then the sines."""
        # Models were trained with angles rounded to float32.
        angles = (positions.astype(np.float32)[:, None] * self.frequencies).astype(np.float64)
        return np.hstack([self.amplitude * np.cos(angles), self.amplitude * np.sin(angles)])

    def span(self, start: int, count: int) -> _Doubles:
        """The same, for a run of positions. Those of a reply are made a block at a time."""
        block, skip = divmod(start, _BLOCK)
        if skip + count > _BLOCK:
            return self.at(np.arange(start, start + count))
        return _block(self, block)[skip : skip + count]


@lru_cache(_KEPT_BLOCKS)
def _block(rope: Rotations, index: int) -> _Doubles:
    return rope.at(np.arange(index * _BLOCK, (index + 1) * _BLOCK))


class MlpColumns(NamedTuple):
    """Where an MLP works in a token's row."""

    source: int  # its input, which it leaves as it is
    target: int  # its output; in a tensor split, one term of it
    working: int  # the first of its `working_columns`
    rounded: int  # room for the rounded input of a product, as deep as `hidden` or `inner`


class SiteColumns(NamedTuple):
    """Marks the moment among a layer's operations when a site can be seen, and its place in a row."""

    site: Site
    column: int
    shape: tuple[int, ...]  # for one token
    redo: tuple[Operation, ...] = ()  # what has already used it, and so must be done again after an edit


@dataclass(frozen=True, kw_only=True)
class Mlp(ABC):
    """What follows attention in a layer, without its norms. Names are those within the layer."""

    hidden: int
    inner: int  # the width that a tensor split divides
    down: str  # the module whose inputs it thereby divides

    @property
    @abstractmethod
    def matrices(self) -> int:
        """Its weights, in matrices of `hidden` by `inner`."""

    @property
    @abstractmethod
    def working_columns(self) -> int:
        """A whole number of panels."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Its tensors, as they would be stored if none were quantised."""

    @abstractmethod
    def operations(
        self, weights: ShardWeights, prefix: str, columns: MlpColumns
    ) -> Iterator[Operation | SiteColumns]:
        """Read its weights in the layer named `prefix`, and arrange the operations on them, and its sites."""

    @abstractmethod
    def narrowed(self, portion: Portion) -> "Mlp":
        """One rank's slice of it."""

    @abstractmethod
    def kept(self, portion: Portion) -> dict[str, Kept]:
        """What that slice keeps of each tensor that is divided."""


class Norms(NamedTuple):
    """The modules that normalise a sublayer's input and its output. Either may be missing."""

    before: str = ""
    after: str = ""


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The names in a checkpoint. A module has the tensor NAME.weight, and perhaps NAME.bias."""

    embedding: str  # a tensor
    positions: str = ""  # a tensor, if positions are learned
    head: str = "lm_head.weight"  # a tensor, unless the head is tied
    final_norm: str
    layers: str  # the modules below are LAYERS.0.NAME, and so on
    attention_norms: Norms
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    qkv_by_head: bool = False  # whether that one makes a head's query, key and value before the next head's
    head_norms: tuple[str, ...] = ()  # of queries and of keys, each head by itself
    wide_norms: tuple[str, ...] = ()  # of queries and of keys, all heads together
    output: str
    mlp_norms: Norms
    biased: frozenset[str]  # attention's projections that have a bias
    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A model's architecture, in the terms that the cpu engine's kernels know."""

    vocab: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    centred: bool = False  # LayerNorm with a bias, rather than RMSNorm
    norm_offset: float = 0  # is added to the weights of every norm
    parallel: bool = False  # whether the MLP reads a layer's input, before attention has added to it
    tied: bool
    layout: TensorNames
    positions: int = 0  # how many were learned; 0 for no limit
    interleaved: bool = False  # whether RoPE pairs neighbours
    ropes: tuple[Rotations | None, ...]  # for each layer
    windows: tuple[int, ...]  # for each layer, the positions that a token sees; 0 for all
    mlps: tuple[Mlp, ...]  # for each layer
    embedding_scale: float = 1
    score_scale: float | None = None  # of attention, if it is not the usual
    update_scale: float = 1  # of what each sublayer adds to the residual stream
    logit_scale: float = 1
    score_cap: float = 0  # a soft cap makes cap * tanh(x / cap) of x; 0 for none
    logit_cap: float = 0

    @property
    def n_layers(self) -> int:
        return len(self.windows)

    @property
    def head(self) -> str:
        """The tensor that makes logits."""
        return self.layout.embedding if self.tied else self.layout.head

    @property
    def mlp_units(self) -> int:
        """What a tensor split counts the MLPs in: their width, or a common divisor if they differ."""
        return math.gcd(*(mlp.inner for mlp in self.mlps))

    @property
    def query_scale(self) -> float:
        return self.score_scale or 1 / math.sqrt(self.head_dim)

    def matrix_at(self, place: Place) -> str:
        """The name of its tensor."""
        if isinstance(place, str):
            return self.head if place == "head" else self.layout.embedding
        return "{}.{}.{}.weight".format(self.layout.layers, *place)

    def shapes(self, layers: range) -> Shapes:
        """The tensors of a shard, as they are stored."""
        layout, common = self.layout, self._layer_shapes()
        shapes: Shapes = {}
        if layers.start == 0:
            shapes[layout.embedding] = (self.vocab, self.hidden)
            if self.positions:
                shapes[layout.positions] = (self.positions, self.hidden)
        for layer in layers:
            each = common | self.mlps[layer].shapes()
            shapes |= {f"{layout.layers}.{layer}.{name}": shape for name, shape in each.items()}
        if layers.stop == self.n_layers:
            shapes |= self._norm_shapes(layout.final_norm) | {self.head: (self.vocab, self.hidden)}
        return shapes

    def packings(self, checkpoint: Checkpoint) -> dict[str, Packing]:
        """How each of the model's quantised matrices is packed."""
        return packings(checkpoint, self.shapes(range(self.n_layers)), self.layout.transposed)

    def _norm_shapes(self, *modules: str) -> Shapes:
        kinds = ("weight", "bias") if self.centred else ("weight",)
        return {f"{module}.{kind}": (self.hidden,) for module in modules if module for kind in kinds}

    def _layer_shapes(self) -> Shapes:
        """All but the MLP's."""
        layout, queries, keys = self.layout, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = self._norm_shapes(*layout.attention_norms, *layout.mlp_norms)
        shapes |= {f"{module}.weight": (self.head_dim,) for module in layout.head_norms}
        for module, width in zip(layout.wide_norms, (queries, keys), strict=False):
            shapes[f"{module}.weight"] = (width,)
        widths = (queries, keys, keys) if len(layout.qkv) > 1 else (queries + 2 * keys,)
        sizes = {module: (width, self.hidden) for module, width in zip(layout.qkv, widths, strict=True)}
        sizes[layout.output] = (self.hidden, queries)
        return shapes | linear_shapes(sizes, layout.biased, layout.transposed)


def linear_shapes(sizes: Mapping[str, tuple[int, int]], biased: Collection[str], transposed: bool) -> Shapes:
    """The tensors of projections, from each module's outputs and inputs."""
    shapes: Shapes = {}
    for module, (outputs, inputs) in sizes.items():
        shapes[f"{module}.weight"] = (inputs, outputs) if transposed else (outputs, inputs)
        if module in biased:
            shapes[f"{module}.bias"] = (outputs,)
    return shapes
