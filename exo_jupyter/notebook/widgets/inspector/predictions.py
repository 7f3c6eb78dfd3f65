"""How a change to a cache moves the distribution of the next token."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.facade import inner
from exo_jupyter.client.kv_cache.cache import KVCache
from exo_jupyter.notebook.widgets.inspector.spelling import LONGEST_PART, candidate, unfinished
from exo_jupyter.protocol.errors import ExoError

_SHOWN = 5


class Prediction(NamedTuple):
    logprobs: NDArray[np.float64]
    begun: bytes  # of a character, which the next token may complete


def predict(cache: KVCache) -> Prediction | str:
    """The prediction, or why there is none."""
    try:
        logits, state = cache.logits().astype(np.float64), inner(cache).examine()
        last = zip(
            reversed(state.tokens), reversed(state.positions), range(1, LONGEST_PART + 1), strict=False
        )
        end = [token for token, position, back in last if position == state.length - back][::-1]
        begun = unfinished(inner(cache).model.token_bytes(end)) if end else b""
    except ExoError as error:
        return str(error)
    return Prediction(logits - np.logaddexp.reduce(logits), begun)


def compared(cache: KVCache, earlier: Prediction | str, later: Prediction | str) -> dict[str, Any]:
    """The likeliest tokens of either side, each with both probabilities."""
    if isinstance(earlier, str) or isinstance(later, str):
        return {"tokens": [], "problem": earlier if isinstance(earlier, str) else later}
    before, after = earlier.logprobs, later.logprobs
    begun = later.begun if later.begun == earlier.begun else b""
    likeliest = {int(token) for side in (before, after) for token in np.argsort(-side)[:_SHOWN]}
    tokens = sorted(likeliest, key=lambda token: -max(before[token], after[token]))
    possible = np.isfinite(before) & np.isfinite(after)
    divergence = np.exp(before[possible]) @ (before[possible] - after[possible])
    return {
        "tokens": [
            {
                "piece": candidate(utf8, begun),
                "before": float(np.exp(before[token])),
                "after": float(np.exp(after[token])),
            }
            for token, utf8 in zip(tokens, inner(cache).model.token_bytes(tokens), strict=True)
        ],
        "divergence": max(0.0, float(divergence)),
    }
