"""Shows by value that a model, as this engine runs it, gives what transformers gives in one pass.

On mock weights and in float32, a few tokens go through the model in two chunks and a decode step, at every
cut in question. That fails for a model that looks ahead, keeps state in its modules, forgets its state or its
position between chunks, or passes something across a cut that the trace did not see.
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.torch.dataflow import Dataflow
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout
from exo_jupyter.engines.torch.kv_cache.store import CacheStore
from exo_jupyter.engines.torch.loading.skeleton import Model
from exo_jupyter.engines.torch.mock_weights import mock_weights
from exo_jupyter.engines.torch.pipeline_parallel import PipelineStage
from exo_jupyter.engines.torch.recurrence import step_mixers
from exo_jupyter.engines.torch.runner import Manner, ShardRunner
from exo_jupyter.protocol.arrays import Floats

_TOKENS = (7, 14, 21, 28, 4, 11, 18)
_CHUNKS = (0, 3, 6, 7)  # where each begins, and the last ends
_ROWS = (0, 2, 3, 5, 6)  # not all, so that the head is given some of a chunk's
WINDOW = 4  # tokens: one that a trial outgrows
_TOLERANCE = 4e-3  # of the logits' spread. Rounding makes 1e-5, or 1e-3 in Gemma 3n; a fault 2e-2 to 1
_SEEDS = (0, 1)  # rounding may tip a router's choice, but hardly for two sets of weights
_CPU = torch.device("cpu")


class Verdict(NamedTuple):
    manner: Manner
    wrong_cuts: tuple[int, ...]


def try_out(model: Model, flow: Dataflow, layout: CacheLayout, cuts: Collection[int]) -> Verdict:
    """Find a way of running a float32 skeleton that is right, and leave it so. Raises Unsupported."""
    trial = _Trial(model, flow, layout)
    for manner in (Manner(), Manner(positions=True), Manner(stepwise=True)):
        if manner.stepwise:
            step_mixers(model)
        if trial.is_right(sorted(cuts), manner):
            return Verdict(manner, ())
        if cuts and trial.is_right([], manner):
            wrong = [cut for cut in cuts if not trial.is_right([cut], manner)]
            others_hold = trial.is_right(sorted({*cuts} - {*wrong}), manner)
            return Verdict(manner, tuple(wrong if others_hold else cuts))
    raise trial.failure or Unsupported(
        "transformers' code for it gives other logits when it goes on from a cache than in one pass"
    )


def check_causal(model: Model) -> None:
    """Raise Unsupported if a token's logits depend on the tokens after it."""
    for seed in _SEEDS:
        with mock_weights(model, seed):
            whole, beginning = (_one_pass(model, tokens) for tokens in (_TOKENS, _TOKENS[: _CHUNKS[1]]))
        if _agree(beginning, whole[: len(beginning)]) or not np.isfinite(whole).all():
            return
    raise Unsupported(
        "it is not a causal language model as configured: its tokens see those that follow them"
    )


class _Trial:
    def __init__(self, model: Model, flow: Dataflow, layout: CacheLayout) -> None:
        self._model, self._flow, self._layout = model, flow, layout
        self._stage = PipelineStage(model, flow)
        self.failure: Exception | None = None  # what the first attempt raised

    def is_right(self, cuts: Sequence[int], manner: Manner) -> bool:
        try:
            return any(self._attempt(cuts, manner, seed) for seed in _SEEDS)
        except Exception as error:
            self.failure = self.failure or error
            return False

    def _attempt(self, cuts: Sequence[int], manner: Manner, seed: int) -> bool:
        runners = []
        for start, stop in pairwise([0, *cuts, len(self._flow.layers)]):
            layers = range(start, stop)
            store = CacheStore(self._layout, self._model, layers, _CPU, None)
            runners.append(ShardRunner(self._stage, self._flow, store, layers, _CPU, manner))
        first, *others = pairwise(_CHUNKS)
        with mock_weights(self._model, seed):
            found = [_chunk(runners, *first)]
            expected = _one_pass(self._model, _TOKENS)  # in between, to spoil any state that modules keep
            found += [_chunk(runners, *each) for each in others]
        return _agree(np.concatenate(found), expected[list(_ROWS)])


def _chunk(runners: Sequence[ShardRunner], start: int, stop: int) -> Floats:
    rows = [row - start for row in _ROWS if start <= row < stop]
    result: Any = None
    for runner in runners:
        [result] = runner.forward([Segment(0, start, _TOKENS[start:stop], rows, result)])
        if isinstance(result, Exception):
            raise result
    return np.asarray(result)


def _one_pass(model: Model, tokens: Sequence[int]) -> Floats:
    logits: Floats = model(input_ids=torch.tensor([tokens])).logits[0].numpy()
    return logits


def _agree(found: Floats, expected: Floats) -> bool:
    return found.shape == expected.shape and bool(abs(found - expected).max() < _TOLERANCE * expected.std())
