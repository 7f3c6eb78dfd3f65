"""The model's own final norm, head and cap, applied to any residual."""

from contextlib import ExitStack
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.mlx.intercept import overridden
from exo_jupyter.engines.mlx.kv_cache.sequence_caches import SequenceCaches
from exo_jupyter.engines.mlx.loading.architecture import Model
from exo_jupyter.engines.mlx.nesting import leaves, new_handles, with_first
from exo_jupyter.engines.mlx.parallel.dataflow import Dataflow
from exo_jupyter.protocol.arrays import Floats


class Unembedding:
    """Calls the whole model with every layer returning the residual. What precedes them stays unevaluated."""

    def __init__(self, model: Model, flow: Dataflow) -> None:
        self._model = model
        self._results = [results[0] for results in flow.results if results]
        self._shadowed = [index for index, use in enumerate(flow.caches) if use.loop_reads and use.can_shadow]

    def logits(self, residuals: Floats) -> mx.array:
        _, like = next(leaves(self._results[-1]))
        stream = mx.array(np.ascontiguousarray(residuals))[None].astype(like.dtype)
        caches = SequenceCaches(make_prompt_cache(self._model), [], self._shadowed)
        caches.advance(1)  # afm7's loop takes keys from a cache, which must not be empty
        with ExitStack() as stack:
            for layer, result in zip(self._model.layers, self._results, strict=True):
                stack.enter_context(overridden(layer, _returning(with_first(result, stream))))
            logits: mx.array = self._model(mx.zeros((1, len(residuals)), mx.int32), cache=caches.full)
        return logits[0].astype(mx.float32)


def _returning(result: Any) -> Any:
    return lambda *_, **__: new_handles(result)
