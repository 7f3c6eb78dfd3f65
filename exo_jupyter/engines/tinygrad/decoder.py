"""The arithmetic of a Llama-style decoder. It keeps nothing of any sequence."""

import numpy as np

from exo_jupyter.engines.tinygrad.jit import Jit, Tensor, Weights
from exo_jupyter.engines.tinygrad.survey import Architecture
from exo_jupyter.protocol.arrays import Floats

CHUNK = 16  # the most tokens of one call. Kernels are compiled for that many, and for one
_FEWEST_ROWS = 256  # of a cache that attention is compiled for, and then for each power of two
Tensors = dict[str, Tensor]


class Decoder:
    """Its public methods take and return NumPy arrays, and the private ones are what tinygrad compiles."""

    def __init__(self, model: Architecture) -> None:
        self._model = model
        self._frequencies = np.array(model.frequencies, np.float32)
        self._project, self._attend = Jit(self._projections), Jit(self._attention)
        self._finish, self._unembed = Jit(self._output_and_mlp), Jit(self._head)

    def layer(
        self, weights: Weights, hidden: Floats, start: int, past: Floats, window: int
    ) -> tuple[Floats, Floats]:
        """Run up to CHUNK tokens from `start`. Returns their new `hidden`, and `past` with their rows.

        `past` is [positions just before start, 2 * kv_heads, head_dim]: keys, then values.
        """
        count, padded = len(hidden), _padded(hidden)
        # Models were trained with angles rounded to float32.
        angles = np.arange(start, start + count, dtype=np.float32)[:, None, None] * self._frequencies
        turns = self._model.amplitude * np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
        queries, new = self._project(weights, hidden, turns, rows=(padded, padded))
        cache = np.concatenate([past, new])
        own = np.arange(len(past), len(cache), dtype=np.float32)
        spans = np.stack([own - (window or len(cache)) + 1, own], axis=1)
        capacity = max(_FEWEST_ROWS, 1 << (len(cache) - 1).bit_length())
        (heads,) = self._attend({}, queries, spans, cache, rows=(padded, padded, capacity))
        (hidden,) = self._finish(weights, hidden, heads, rows=(padded, padded))
        return hidden, cache

    def logits(self, weights: Weights, hidden: Floats) -> Floats:
        """[tokens, vocab], for any number of tokens. `weights` has "norm.weight" and "head.weight"."""
        logits = np.empty((len(hidden), self._model.vocab), np.float32)
        for at in range(0, len(hidden), CHUNK):
            chunk = hidden[at : at + CHUNK]
            (logits[at : at + CHUNK],) = self._unembed(weights, chunk, rows=(_padded(chunk),))
        return logits

    def _projections(self, weights: Tensors, hidden: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
        """`turns` is [tokens, 2, head_dim / 2]: RoPE's cosines and sines."""
        normed = self._norm(weights, "input_layernorm", hidden)
        queries, keys, values = (
            _linear(weights, f"self_attn.{name}_proj", normed).reshape(len(hidden), -1, self._model.head_dim)
            for name in "qkv"
        )
        if self._model.head_norms:
            queries = self._norm(weights, "self_attn.q_norm", queries)
            keys = self._norm(weights, "self_attn.k_norm", keys)
        return _rotate(queries, turns), _rotate(keys, turns).cat(values, dim=1)

    def _attention(self, _: Tensors, queries: Tensor, spans: Tensor, cache: Tensor) -> tuple[Tensor]:
        """`spans` is [tokens, 2]: the first and the last row of the cache that each token sees."""
        keys, values = cache.transpose(0, 1).chunk(2)
        rows = Tensor.arange(len(cache))
        visible = (spans[:, :1] <= rows) & (rows <= spans[:, 1:])
        heads = queries.transpose(0, 1).scaled_dot_product_attention(keys, values, visible, enable_gqa=True)
        return (heads.transpose(0, 1).flatten(1),)

    def _output_and_mlp(self, weights: Tensors, hidden: Tensor, heads: Tensor) -> tuple[Tensor]:
        hidden = hidden + _linear(weights, "self_attn.o_proj", heads)
        normed = self._norm(weights, "post_attention_layernorm", hidden)
        neurons = _linear(weights, "mlp.gate_proj", normed).silu() * _linear(weights, "mlp.up_proj", normed)
        return (hidden + _linear(weights, "mlp.down_proj", neurons),)

    def _head(self, weights: Tensors, hidden: Tensor) -> tuple[Tensor]:
        return (_linear(weights, "head", self._norm(weights, "norm", hidden)),)

    def _norm(self, weights: Tensors, module: str, values: Tensor) -> Tensor:
        scale = (values.square().mean(-1, keepdim=True) + self._model.epsilon).rsqrt()
        return values * scale * weights[f"{module}.weight"]


def _padded(tokens: Floats) -> int:
    return 1 if len(tokens) == 1 else CHUNK


def _linear(weights: Tensors, module: str, values: Tensor) -> Tensor:
    return values.linear(weights[f"{module}.weight"].T, weights.get(f"{module}.bias"))


def _rotate(heads: Tensor, turns: Tensor) -> Tensor:
    (first, second), (cos, sin) = heads.chunk(2, dim=-1), turns.chunk(2, dim=1)
    return (first * cos - second * sin).cat(second * cos + first * sin, dim=-1)
