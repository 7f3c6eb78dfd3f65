"""The logit lens: the model's own final norm, head and cap, on any residual."""

from dataclasses import dataclass

import numpy as np
import torch

from exo_jupyter.engines.layer_sites import MIXING_HEAD
from exo_jupyter.engines.torch.boundary import to_device, with_stream
from exo_jupyter.engines.torch.scratch_passes import ScratchPasses
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError

_MOST_ROWS = 256  # in one call, for which the model also makes positions and masks


@dataclass(frozen=True)
class Lens:
    """Calls the model with residuals in place of its last layer's output."""

    passes: ScratchPasses
    context: int | None  # beyond which the model may have no positions

    def logits(self, residuals: Floats) -> Floats:
        if reason := self._obstacle():
            raise RequestError(f"This model has no logit lens: {reason}.")
        step = min(_MOST_ROWS, self.context or _MOST_ROWS)
        logits = np.empty((len(residuals), self.passes.flow.vocab_size), np.float32)
        for first in range(0, len(residuals), step):
            logits[first : first + step] = self._unembed(residuals[first : first + step])
        return logits

    def _obstacle(self) -> str | None:
        """Every head in transformers works on each position by itself. A checkpoint's own code may not."""
        if not type(self.passes.model).__module__.startswith("transformers."):
            return MIXING_HEAD
        return self.passes.prober.sites[len(self.passes.flow.layers) - 1].unserved.get("residual")

    def _unembed(self, residuals: Floats) -> Floats:
        stream, count = to_device(residuals, self.passes.device)[None], len(residuals)
        sample = self.passes.sample_input(len(self.passes.flow.layers), 0)
        received = with_stream(sample, lambda like: stream.to(like.dtype))
        with torch.no_grad():
            logits: Floats = self.passes.logits([0] * count, received, range(count)).numpy(force=True)
        return logits
