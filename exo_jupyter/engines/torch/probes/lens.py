"""The logit lens: the model's own final norm, head and cap, on any residual."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from exo_jupyter.engines.layer_sites import MIXING_HEAD, LayerSites
from exo_jupyter.engines.torch.boundary import to_device, with_stream
from exo_jupyter.engines.torch.dataflow import Dataflow
from exo_jupyter.engines.torch.kv_cache.store import CacheStore
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.engines.torch.pipeline_parallel import PipelineStage
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError

_MOST_ROWS = 256  # in one call, for which the model also makes positions and masks


@dataclass(frozen=True)
class Lens:
    """Calls the model with residuals in place of its last layer's output."""

    model: Model
    stage: PipelineStage
    flow: Dataflow
    store: CacheStore
    device: torch.device
    context: int | None  # beyond which the model may have no positions
    sites: Mapping[int, LayerSites]

    def logits(self, residuals: Floats) -> Floats:
        if reason := self._obstacle():
            raise RequestError(f"This model has no logit lens: {reason}.")
        step = min(_MOST_ROWS, self.context or _MOST_ROWS)
        logits = np.empty((len(residuals), self.flow.vocab_size), np.float32)
        for first in range(0, len(residuals), step):
            logits[first : first + step] = self._unembed(residuals[first : first + step]).numpy(force=True)
        return logits

    def _obstacle(self) -> str | None:
        """Every head in transformers works on each position by itself. A checkpoint's own code may not."""
        if not type(self.model).__module__.startswith("transformers."):
            return MIXING_HEAD
        return self.sites[len(self.flow.layers) - 1].unserved.get("residual")

    def _unembed(self, residuals: Floats) -> torch.Tensor:
        stream, count = to_device(residuals, self.device)[None], len(residuals)
        received = with_stream(self.flow.results[-1][0], lambda like: stream.to(like.dtype))
        tokens = torch.zeros((1, count), dtype=torch.int64, device=self.device)
        with torch.no_grad(), self.store.scratch(count) as cache:
            return self.stage.logits(tokens, cache, len(self.flow.layers), received, range(count))[0]
