"""A model that never stops: at temperature 1, each token is one of a few words, at random."""

import numpy as np

from exo_jupyter.conformance.checkpoints import llama, write, write_tokenizer

WORDS = [f" {first}{last}" for first in ("ba", "ko", "mi", "tu") for last in ("lo", "ne", "ra", "shi")]


def write_talker(folder, context=32768, *, in_turn=False):
    """With `in_turn` the words mostly come in their order, so that speculation multiplies its speed."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = write_tokenizer(folder, WORDS)
    config, weights = llama(layers=2, hidden=32, vocab=260 + len(WORDS), context=context)
    for name, weight in weights.items():
        weight[:] = "norm" in name
    weights["model.embed_tokens.weight"][:, 0] = 1
    weights["lm_head.weight"][ids, 0] = np.linspace(6, 5.7, len(ids))
    if in_turn:
        weights["model.embed_tokens.weight"][ids, 1 + np.arange(len(ids))] = 1
        weights["lm_head.weight"][np.roll(ids, -1), 1 + np.arange(len(ids))] = 1.6
    write(folder, config, weights)
    write_tokenizer(folder, WORDS)
    return folder
