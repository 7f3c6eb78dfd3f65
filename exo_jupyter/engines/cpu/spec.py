"""Describes a dense decoder for the `cpu` engine: its sizes, its RoPE, and where its tensors are."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.protocol.arrays import Floats

_Doubles = NDArray[np.float64]
_BLOCK, _KEPT_BLOCKS = 32, 128
Shapes = dict[str, tuple[int, ...]]
HEAD = "lm_head.weight"
MAX_HEAD_DIM = 4096  # so that a mistyped config cannot exhaust the memory


@dataclass(frozen=True, eq=False)
class Rotations:
    frequencies: Floats  # [head_dim / 2], in radians for each position
    amplitude: float  # of the cosines and sines

    def at(self, positions: NDArray[np.int64]) -> _Doubles:
        """[positions, head_dim]: the cosines, then the sines."""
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


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """The names in a checkpoint. A module has the tensor NAME.weight, and perhaps NAME.bias."""

    embedding: str  # a tensor
    positions: str = ""  # a tensor, if positions are learned
    final_norm: str
    layers: str  # the modules below are LAYERS.0.NAME, and so on
    attention_norm: str
    qkv: tuple[str, ...]  # three projections, or one that makes all three
    head_norms: tuple[str, ...] = ()  # of queries and of keys
    output: str
    mlp_norm: str
    up: tuple[str, ...]  # SwiGLU's gate and its other half, or one projection that GELU follows
    down: str
    biased: frozenset[str]  # the projections that have a bias
    transposed: bool = False  # whether the layers' matrices are stored as [inputs, outputs]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A model's architecture, in the terms that the cpu engine's kernels know."""

    vocab: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    epsilon: float
    centred: bool = False  # LayerNorm with a bias, rather than RMSNorm
    tied: bool
    layout: TensorNames
    positions: int = 0  # how many were learned; 0 for no limit
    rope: Rotations | None = None
    interleaved: bool = False
    rotates: tuple[bool, ...]  # for each layer
    windows: tuple[int, ...]  # for each layer, the positions that a token sees; 0 for all

    @property
    def n_layers(self) -> int:
        return len(self.windows)

    @property
    def head(self) -> str:
        """The tensor that makes logits."""
        return self.layout.embedding if self.tied else HEAD

    def shapes(self, layers: range) -> Shapes:
        """The tensors of a shard, as they are stored."""
        layout, each = self.layout, self._layer_shapes()
        shapes: Shapes = {}
        if layers.start == 0:
            shapes[layout.embedding] = (self.vocab, self.hidden)
            if self.positions:
                shapes[layout.positions] = (self.positions, self.hidden)
        shapes |= {f"{layout.layers}.{layer}.{name}": each[name] for layer in layers for name in each}
        if layers.stop == self.n_layers:
            shapes |= self._norm_shapes(layout.final_norm) | {self.head: (self.vocab, self.hidden)}
        return shapes

    def _norm_shapes(self, module: str) -> Shapes:
        kinds = ("weight", "bias") if self.centred else ("weight",)
        return {f"{module}.{kind}": (self.hidden,) for kind in kinds}

    def _layer_shapes(self) -> Shapes:
        layout, queries, keys = self.layout, self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = self._norm_shapes(layout.attention_norm) | self._norm_shapes(layout.mlp_norm)
        shapes |= {f"{module}.weight": (self.head_dim,) for module in layout.head_norms}
        widths = (queries, keys, keys) if len(layout.qkv) > 1 else (queries + 2 * keys,)
        for module, outputs, inputs in [
            *((module, width, self.hidden) for module, width in zip(layout.qkv, widths, strict=True)),
            (layout.output, self.hidden, queries),
            *((module, self.intermediate, self.hidden) for module in layout.up),
            (layout.down, self.hidden, self.intermediate),
        ]:
            shapes[f"{module}.weight"] = (inputs, outputs) if layout.transposed else (outputs, inputs)
            if module in layout.biased:
                shapes[f"{module}.bias"] = (outputs,)
        return shapes
