"""An edit of every site, for the engine and for transformers. `make_site_reference.py` records the latter."""

import numpy as np

from tests.engines.cpu import tiny

VARIANTS = (
    *("gpt2", "neox", "neox-serial", "gemma2", "gemma3", "olmo2", "phi3", "granite"),
    *("qwen3-moe-alternating", "mixtral", "granite-moe", "olmoe"),
)
SITES = ("queries", "keys", "values", "scores", "attention", "residual_mid", "router", "neurons")
TOKENS = tiny.TOKENS[:26]  # more than a window
N_LAYERS = 2
RECORDED = 4  # the reference has the sites of the last layer for so many of the last tokens


def write(folder, variant):
    layers = "n_layer" if variant == "gpt2" else "num_hidden_layers"
    return tiny.write(folder, *tiny.model(variant, **{layers: N_LAYERS}))


def scaled(values, first=0):
    """[tokens, ...] with a factor for each number. `first` is that of a slice's first head or neuron."""
    numbers = np.arange(values[0].size).reshape(values.shape[1:]) + first * values[0, 0].size
    return values * (1 + np.sin(numbers) / 2).astype(np.float32)


def rescored(scores, keys, first=0):
    """[heads, queries, keys] with a bias for each head and key."""
    heads = first + np.arange(len(scores))[:, None, None]
    return scores + np.sin((1 + heads) * keys).astype(np.float32)


def rerouted(shares, positions):
    """Tokens take turns: they keep their experts, lose all, get others, or get every one."""
    choices = [shares, 0 * shares, np.roll(shares, 1, axis=1), shares - 0.1]
    return np.choose(positions[:, None] % len(choices), choices)
