"""Runs some of a shard's layers by themselves, as gradients and the search for matrices do."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from exo_jupyter.engines.torch.boundary import map_tensors
from exo_jupyter.engines.torch.dataflow import Dataflow
from exo_jupyter.engines.torch.kv_cache.store import CacheStore
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.engines.torch.pipeline_parallel import PipelineStage
from exo_jupyter.engines.torch.probes.prober import Prober
from exo_jupyter.engines.visitor import Visitor


@dataclass(frozen=True)
class ScratchPasses:
    """Each pass begins at position 0 with a cache of its own, and leaves the shard as it was.

    `received` is what the layer before the first that runs has returned; None before layer 0.
    """

    model: Model
    flow: Dataflow
    stage: PipelineStage
    store: CacheStore
    prober: Prober
    device: torch.device

    def run(
        self,
        layers: range,
        tokens: Sequence[int],
        received: Any,
        visitor: Visitor[torch.Tensor] | None = None,
    ) -> Any:
        """The result of the last of `layers`."""
        probed = self.prober.attached(visitor, 0, len(tokens)) if visitor else nullcontext()
        with probed as hook, self.store.scratch(len(tokens), hook=hook) as cache:
            return self.stage.run(self._ids(tokens), cache, layers, received)

    def logits(self, tokens: Sequence[int], received: Any, rows: Sequence[int]) -> torch.Tensor:
        """[rows, vocab], by the head alone."""
        with self.store.scratch(len(tokens)) as cache:
            return self.stage.logits(self._ids(tokens), cache, len(self.flow.layers), received, rows)[0]

    def sample_input(self, layer: int, index: int) -> Any:
        """Something that a layer could receive, for the tokens of the dry run's pass with that `index`."""
        if layer == 0:
            return None
        return map_tensors(lambda _, x: x.to(self.device, copy=True), self.flow.results[layer - 1][index])

    def _ids(self, tokens: Sequence[int]) -> torch.Tensor:
        return torch.tensor([list(tokens)], device=self.device)
