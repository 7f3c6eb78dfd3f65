"""A Llama in float64 NumPy with the simplest possible cache: the reference for caches and probes."""

import copy
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from exo_jupyter.protocol.model_spec import Site

Array = NDArray[Any]
Edit = Callable[[Site, int, Array, Array], Array | None]  # of a site, its layer, its values, their positions

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu_pytorch_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}


def rounded(rows: Array, cache_bits: int | None) -> Array:
    """[..., width] in float64, as a cache of `cache_bits` gives them back."""
    if cache_bits is None:
        return np.asarray(rows, np.float64)
    rows = np.asarray(rows, np.float32)
    if cache_bits == 16:
        return rows.astype(np.float16).astype(np.float64)
    width = rows.shape[-1]
    size = 32 if width % 32 == 0 else 16 if width % 16 == 0 else width
    groups = rows.reshape(*rows.shape[:-1], width // size, size)
    fraction, exponent = np.frexp(np.abs(groups).max(axis=-1, keepdims=True) / np.float32(127))
    scales = np.ldexp(np.rint(fraction * 256) / 256, exponent)  # a bfloat16 has 8 significant bits
    with np.errstate(invalid="ignore"):
        multiples = np.rint(groups / np.where(scales == 0, 1, scales))
        return (multiples * scales).reshape(rows.shape).astype(np.float64)


def _rope(config: dict[str, Any], size: int) -> tuple[Array, float]:
    """The radians by which each pair turns at each position, and the factor by which it is lengthened."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    pairs, kind = np.arange(size // 2), rope.get("rope_type", rope.get("type", "default"))
    turns, factor = rope["rope_theta"] ** (-2 * pairs / size), rope.get("factor", 1)
    if kind in ("default", "linear"):
        return turns / factor, 1
    circles = rope["original_max_position_embeddings"] * turns / (2 * np.pi)  # within the original context
    if kind == "llama3":
        limits = rope["low_freq_factor"], rope["high_freq_factor"]
        return turns * np.interp(circles, limits, [1 / factor, 1]), 1
    assert kind == "yarn", kind
    # It slows the pairs from the one that makes 32 circles to the one that makes 1, rounded outwards.
    first, last = np.log(circles[0] / [32, 1]) / np.log(circles[0] / circles[1])
    ramp = max(np.floor(first), 0), min(np.ceil(last), size - 1)
    return turns * np.interp(pairs, ramp, [1, 1 / factor]), 1 + 0.1 * np.log(factor)


class Plain:
    """One sequence of a Llama or a Mistral in float32 files. It reads the config without the product's help.

    Attributes:
        history: Every token that has run, evicted or not.
    """

    def __init__(self, folder: Path, cache_bits: int | None = None) -> None:
        self._config = config = json.loads((folder / "config.json").read_text())
        files = [load_file(file) for file in folder.glob("*.safetensors")]
        self._weights = {name: file[name].astype(np.float64) for file in files for name in file}
        slides = config["model_type"] == "mistral" and config.get("sliding_window")
        kinds = config.get("layer_types") or ["sliding" if slides else "full"] * config["num_hidden_layers"]
        self._windows = [config["sliding_window"] if "sliding" in kind else np.inf for kind in kinds]
        self._size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self._turns, self._amplitude = _rope(config, self._size)
        self._activate = _ACTIVATIONS[config.get("hidden_act", "silu")]
        self.history: list[int] = []
        self.cache_bits = cache_bits
        # For each layer, keys and values of every position: [2, kv_heads, length, head_dim].
        self._rows = [np.zeros((2, config["num_key_value_heads"], 0, self._size)) for _ in kinds]
        self._held = np.zeros((len(kinds), config["num_key_value_heads"], 0), bool)  # by position

    @property
    def length(self) -> int:
        return len(self.history)

    @property
    def positions(self) -> list[int]:
        """Those of the rows that any head holds."""
        return np.flatnonzero(self._held.any(axis=(0, 1))).tolist()

    @property
    def heads(self) -> Array:
        """Which heads hold each of `positions`: [layers, kv_heads, positions]. Windows play no part."""
        return self._held[..., self.positions]

    @property
    def tokens(self) -> list[int]:
        """Those of the rows held."""
        return [self.history[position] for position in self.positions]

    def extend(self, tokens: Sequence[int], edit: Edit | None = None) -> Array:
        """Logits [tokens, vocab].

        `edit(site, layer, values, positions)` sees every site, and returns the values to go on with, or None.
        "scores" and "attention" have [heads, tokens, rows held with the new ones]. A masked score stays -inf,
        and attention cannot be changed. The model is dense, so it has no "router".
        """
        self.history = [*self.history, *map(int, tokens)]
        self._held = np.pad(self._held, ((0, 0), (0, 0), (0, len(tokens))), constant_values=True)
        return self._run(len(tokens), edit)

    def activations(self, tokens: Sequence[int]) -> dict[tuple[Site, int], Array]:
        """What `extend` shows at each site and layer."""
        seen: dict[tuple[Site, int], Array] = {}
        self.extend(tokens, lambda site, layer, values, _: seen.setdefault((site, layer), values))
        return seen

    def _run(self, count: int, edit: Edit | None) -> Array:
        """The last `count` tokens. Those that have no rows yet store them."""
        tokens, positions = self.history[-count:], np.arange(self.length - count, self.length)

        def visit(site: Site, layer: int, values: Array) -> Array:
            edited = edit(site, layer, values.copy(), positions) if edit else None
            return values if edited is None else np.asarray(edited, np.float64)

        x = visit("embedding", 0, self._weights["model.embed_tokens.weight"][list(tokens)])
        for layer in range(len(self._rows)):
            name = f"model.layers.{layer}"
            heads = self._attend(layer, self._norm(x, f"{name}.input_layernorm"), positions, visit)
            heads = visit("heads", layer, heads).reshape(len(x), -1)
            x = x + visit("attention_output", layer, self._linear(heads, f"{name}.self_attn.o_proj"))
            x = visit("residual_mid", layer, x)
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
            neurons = visit("neurons", layer, self._activate(gate) * up)
            update = self._linear(neurons, f"{name}.mlp.down_proj")
            x = visit("residual", layer, x + visit("mlp_output", layer, update))
        return self.unembed(x)

    def unembed(self, residuals: Array) -> Array:
        head = "lm_head" if "lm_head.weight" in self._weights else "model.embed_tokens"
        return self._linear(self._norm(residuals, "model.norm"), head)

    def reread(self, count: int, edit: Edit | None = None) -> Array:
        """[count, vocab] of the last tokens run again. Each sees the stored rows before it, and itself."""
        return self._run(count, edit)

    def next_logits(self, edit: Edit | None = None) -> Array:
        """[vocab], from the last token run again. Nothing is stored."""
        return self.reread(1, edit)[0]

    def keys(self, layer: int) -> Array:
        """[kv_heads, rows, head_dim] for `positions`, within the window. NaN where a head lacks one."""
        return self._read(layer)[0]

    def values(self, layer: int) -> Array:
        return self._read(layer)[1]

    def write(self, layer: int, keys: Array | None = None, values: Array | None = None) -> None:
        """The inverse of `keys` and `values`. What stands where a head lacks a row is passed over."""
        rows, positions = self._rows[layer].copy(), self._within_window(layer)
        for half, given in zip(rows, (keys, values), strict=True):
            if given is not None:
                given = np.where(self._held[layer][:, positions, None], given, 0)
                half[:, positions] = rounded(given, self.cache_bits)
        self._store(layer, rows)

    def positions_in(self, layer: int, head: int | None = None) -> list[int]:
        """Those of the rows that one head of a layer holds, or that any of its heads does."""
        held = self._held[layer].any(axis=0) if head is None else self._held[layer, head]
        return [position for position in self._within_window(layer) if held[position]]

    def rewind(self, count: int) -> None:
        """Drop the last `count` positions, held or not."""
        self.history = self.history[: self.length - count]
        self._held = self._held[..., : self.length]
        self._rows = [rows[:, :, : self.length] for rows in self._rows]

    def evict(
        self,
        positions: Iterable[int],
        layers: Iterable[int] | None = None,
        heads: Iterable[int] | None = None,
    ) -> None:
        """From these key-value heads of these layers. None stands for all."""
        chosen = zip((layers, heads, positions), self._held.shape, strict=True)
        self._held = self._held.copy()
        self._held[np.ix_(*(range(size) if each is None else list(each) for each, size in chosen))] = False

    def fork(self) -> Self:
        return copy.copy(self)  # no list or array is ever changed in place

    def _store(self, layer: int, rows: Array) -> None:
        self._rows = [*self._rows[:layer], rows, *self._rows[layer + 1 :]]

    def _within_window(self, layer: int) -> list[int]:
        return [position for position in self.positions if position >= self.length - self._windows[layer]]

    def _read(self, layer: int) -> Array:
        positions = self._within_window(layer)
        return np.where(self._held[layer][:, positions, None], self._rows[layer][:, :, positions], np.nan)

    def _attend(
        self, layer: int, x: Array, positions: Array, visit: Callable[[Site, int, Array], Array]
    ) -> Array:
        name = f"model.layers.{layer}.self_attn"
        queries, keys, values = (
            self._linear(x, f"{name}.{part}_proj").reshape(len(x), -1, self._size) for part in "qkv"
        )
        queries = visit("queries", layer, self._rotate(queries, positions)).transpose(1, 0, 2)
        keys = visit("keys", layer, self._rotate(keys, positions)).transpose(1, 0, 2)
        values = visit("values", layer, values).transpose(1, 0, 2)
        new = rounded(np.stack([keys, values]), self.cache_bits)
        if self._rows[layer].shape[2] < self.length:
            self._store(layer, np.concatenate([self._rows[layer], new], axis=2))
        group, columns = len(queries) // len(keys), sorted({*self.positions, *positions.tolist()})
        keys, values = self._rows[layer][:, :, columns].repeat(group, axis=1)
        own_keys, own_values = new.repeat(group, axis=1)
        queries = queries / np.sqrt(self._size)
        distance = positions[:, None] - columns
        held = self._held[layer][:, None, columns].repeat(group, axis=0)
        is_seen = held & (distance > 0) & (distance < self._windows[layer])
        scores = np.where(is_seen, queries @ keys.transpose(0, 2, 1), -np.inf)
        scores[:, distance == 0] = (queries * own_keys).sum(axis=-1)
        scores = np.where(scores == -np.inf, scores, visit("scores", layer, scores))
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        visit("attention", layer, weights)
        mixed = (weights * is_seen) @ values + weights[:, distance == 0, None] * own_values
        return mixed.transpose(1, 0, 2)

    def _rotate(self, heads: Array, positions: Array) -> Array:
        half = self._size // 2
        pairs = heads[..., :half] + 1j * heads[..., half:]
        turned = self._amplitude * pairs * np.exp(1j * positions[:, None, None] * self._turns)
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _norm(self, x: Array, name: str) -> Array:
        squares = np.mean(np.square(x, dtype=np.float64), axis=-1, keepdims=True)
        return x / np.sqrt(squares + self._config["rms_norm_eps"]) * self._weights[f"{name}.weight"]

    def _linear(self, x: Array, name: str) -> Array:
        return x @ self._weights[f"{name}.weight"].T + self._weights.get(f"{name}.bias", 0)
