"""The next token's distribution, before and after a change."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.protocol.errors import RequestError

Prediction = NDArray[np.float64] | str  # logprobs, or why there are none

_SHOWN = 5


def predict(cache: KVCache) -> Prediction:
    try:
        logits = cache.logits().astype(np.float64)
    except RequestError as error:
        return str(error)
    logprobs: NDArray[np.float64] = logits - np.logaddexp.reduce(logits)
    return logprobs


def compared(cache: KVCache, before: Prediction, after: Prediction) -> dict[str, Any]:
    """The likeliest tokens of either side, each with both probabilities."""
    if isinstance(before, str) or isinstance(after, str):
        return {"tokens": [], "problem": before if isinstance(before, str) else after}
    likeliest = {int(token) for side in (before, after) for token in np.argsort(-side)[:_SHOWN]}
    tokens = sorted(likeliest, key=lambda token: -max(before[token], after[token]))
    possible = np.isfinite(before) & np.isfinite(after)
    divergence = np.exp(before[possible]) @ (before[possible] - after[possible])
    return {
        "tokens": [
            {"piece": piece, "before": float(np.exp(before[token])), "after": float(np.exp(after[token]))}
            for token, piece in zip(tokens, cache._spell(tokens), strict=True)
        ],
        "divergence": max(0.0, float(divergence)),
    }
