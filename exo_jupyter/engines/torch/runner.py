"""Runs segments through one range of layers: from tokens and boundaries to boundaries or logits."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.torch.attention import AttentionHook
from exo_jupyter.engines.torch.dataflow import Dataflow, structure_of
from exo_jupyter.engines.torch.gradients.backpropagator import Backpropagator
from exo_jupyter.engines.torch.kv_cache.store import CacheStore
from exo_jupyter.engines.torch.pipeline_parallel import Keeper, PipelineStage
from exo_jupyter.engines.torch.probes.prober import Prober, host_visitor
from exo_jupyter.protocol.arrays import Boundary, Floats
from exo_jupyter.protocol.errors import RequestError

Result = Boundary | Floats


class Manner(NamedTuple):
    """What a model's code needs in order to go on rightly from a cache. `trials` finds that out."""

    positions: bool = False  # to be told them, as `generate` does: by itself it begins each chunk at 0
    stepwise: bool = False  # `step_mixers`


class ShardRunner:
    """Makes the calls of the model for one shard, and extends the caches in its store."""

    def __init__(
        self,
        stage: PipelineStage,
        flow: Dataflow,
        store: CacheStore,
        layers: range,
        device: torch.device,
        manner: Manner,
        prober: Prober | None = None,
        gradients: Backpropagator | None = None,
    ) -> None:
        self._gradients = gradients
        self._stage, self._flow, self._store, self._prober = stage, flow, store, prober
        self._layers, self._device, self._manner = layers, device, manner
        self._incoming = flow.format_at(layers.start) if layers.start else None
        self._outgoing = flow.format_at(layers.stop) if layers.stop < len(flow.layers) else None
        self._exits = [cut for cut in structure_of(flow).cuts if cut in layers[1:]] + [layers.stop]

    def forward(self, segments: Sequence[Segment]) -> list[Result | Exception]:
        """As `Engine.forward`."""
        can_batch = all(each.is_batched for each in (self._incoming, self._outgoing) if each)
        results: dict[int, Result | Exception] = {}
        for group in self._store.batches(segments) if can_batch else [[each] for each in segments]:
            results |= zip([each.sequence for each in group], self._attempt(group), strict=True)
        return [results[each.sequence] for each in segments]

    def _attempt(self, group: Sequence[Segment]) -> Sequence[Result | Exception]:
        """The store undoes a batch that fails, so its members can show one by one whose failure it is."""
        try:
            return self._run(group)
        except Exception as error:
            if len(group) == 1:
                return [error]
        return [result for each in group for result in self._attempt([each])]

    def _run(self, group: Sequence[Segment]) -> Sequence[Result]:
        first = group[0]
        tokens = self._tokens(group)
        hidden = [each.hidden for each in group]
        received = self._incoming.unpack(hidden, tokens.shape[1], self._device) if self._incoming else None
        rows = [] if self._outgoing else sorted({int(row) for each in group for row in each.rows})
        if rows and not 0 <= rows[0] <= rows[-1] < len(first.tokens):
            raise ValueError(
                f"Rows {rows[0]} to {rows[-1]} are not within a segment of {len(first.tokens)} tokens."
            )
        result = self._call(group, tokens, received, rows)
        if self._outgoing:
            is_cut_short = first.depth is not None and first.depth <= self._layers.stop
            return [Boundary(())] * len(group) if is_cut_short else self._outgoing.pack(result, len(group))
        if not rows:
            return [np.zeros((0, self._flow.vocab_size), np.float32)] * len(group)
        return [
            logits if len(each.rows) == len(rows) else logits[np.searchsorted(rows, each.rows)]
            for each, logits in zip(group, result.numpy(force=True), strict=True)
        ]

    def _call(
        self, group: Sequence[Segment], tokens: torch.Tensor, received: Any, rows: Sequence[int]
    ) -> Any:
        """One call of the model. It yields the logits of `rows`, or without any the last layer's result."""
        start, depth = self._layers.start, group[0].depth or self._layers.stop
        keep = self._keeper(group[0])
        with self._extended(group) as cache:
            if self._manner.positions:
                starts = torch.tensor([[each.start] for each in group], device=self._device)
                cache["position_ids"] = starts + torch.arange(tokens.shape[1], device=self._device)
            if rows:
                return self._stage.logits(tokens, cache, start, received, rows, keep)
            stop = next((each for each in self._exits if each >= depth), self._layers.stop)
            return self._stage.run(tokens, cache, range(start, stop), received, keep)

    @contextmanager
    def _extended(self, group: Sequence[Segment]) -> Iterator[dict[str, Any]]:
        """A probe may fail as it ends, so it ends while the store can still undo the call."""
        with ExitStack() as probing:
            hook = probing.enter_context(self._probed(group[0]))
            with self._store.extended(group, hook) as cache, probing.pop_all():
                yield cache

    def _probed(self, segment: Segment) -> AbstractContextManager[AttentionHook | None]:
        if segment.probe is None or self._prober is None:
            return nullcontext()
        visitor = host_visitor(segment.probe, self._device)
        return self._prober.attached(visitor, segment.start, len(segment.tokens))

    def _keeper(self, segment: Segment) -> Keeper | None:
        if not segment.for_gradient or self._gradients is None:
            return None
        return self._gradients.keeper(segment.sequence, segment.tokens)

    def _tokens(self, group: Sequence[Segment]) -> torch.Tensor:
        """On a GPU, an index that is out of range would end the process."""
        tokens = np.array([each.tokens for each in group], np.int64)
        if not 0 <= tokens.min() <= tokens.max() < self._flow.embedded:
            raise ValueError(f"This model's token ids go from 0 to {self._flow.embedded - 1}.")
        for token in self._flow.uncounted:
            if token in tokens:
                raise RequestError(
                    f"This model gives its padding token, {token}, no position, which a cache cannot follow. "
                    "Leave that token out."
                )
        return torch.from_numpy(tokens).to(self._device)
