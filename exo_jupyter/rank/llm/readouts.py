"""What the last rank makes of logits: samples, scores and the logit lens. Each begins on the device."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.engines.base import DeviceArray, Engine, SupportsProbes
from exo_jupyter.protocol.arrays import Floats, Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.messages.step import Sampled, StepSegment, Unembed, Values
from exo_jupyter.rank.llm.sampler import (
    Draw,
    Sampler,
    choose_together,
    likeliest_tokens,
    log_softmax,
    log_total,
)

NOT_FINITE = (
    "The model's logits are not finite. If 16-bit activations overflowed, load it with dtype='float32'; "
    "otherwise an edit is too large, or its weights are damaged."
)


class PendingReadout(NamedTuple):
    """What will be reported of a segment, while it is still on the device."""

    values: DeviceArray
    tokens: DeviceArray = None  # for a sample
    alternatives: DeviceArray = None  # for scores: [rows, count], in any order


def read(
    engine: Engine, segment: StepSegment, logits: DeviceArray, sampler: Sampler | None
) -> PendingReadout | Sampled | Draw:
    xp = engine.xp
    if segment.drafted:
        return _verified(engine, segment, logits, sampler)
    if segment.readout == "sample":
        assert sampler
        position = segment.start + segment.rows[0]
        if xp is np:
            return sample(engine, sampler, logits[0], position, segment.allowed)
        return sampler.draw(logits, position, segment.allowed)
    if segment.readout == "score":
        return _scores(xp, logits, segment)
    return PendingReadout(logits)


def _scores(xp: ModuleType, logits: DeviceArray, segment: StepSegment) -> PendingReadout:
    tokens, others = xp.array(segment.targets)[:, None], None
    if count := min(segment.alternatives, logits.shape[-1]):
        others = likeliest_tokens(xp, logits, count).astype(tokens.dtype)
        tokens = xp.concatenate([tokens, others], axis=-1)
    # One row stays in the processor's cache through all passes.
    totals = np.array([log_total(np, row) for row in logits])[:, None] if xp is np else log_total(xp, logits)
    logprobs = xp.take_along_axis(logits, tokens, axis=-1) - totals
    return PendingReadout(logprobs if count else logprobs[:, 0], alternatives=others)


def sample(
    engine: Engine, sampler: Sampler | None, logits: DeviceArray, position: int, allowed: bytes
) -> PendingReadout:
    assert sampler
    tokens, logprobs = sampler.sample(logits, position, allowed)
    engine.submit([tokens, logprobs])
    return PendingReadout(logprobs, tokens)


def sample_together(engine: Engine, draws: Sequence[Draw]) -> list[PendingReadout]:
    chosen = choose_together(engine.xp, draws)
    engine.submit([array for each in chosen for array in each])
    return [PendingReadout(logprobs, tokens) for tokens, logprobs in chosen]


def fetch(engine: Engine, readout: PendingReadout) -> Sampled | Values:
    if readout.tokens is not None:
        return _sampled(engine, readout)
    values = engine.fetch(readout.values)
    if readout.alternatives is None:
        return Values(Tensor.of(values))
    tokens = engine.fetch(readout.alternatives).astype(np.int32)
    order = np.lexsort((tokens, -values[:, 1:]))
    values = np.hstack([values[:, :1], np.take_along_axis(values[:, 1:], order, -1)])
    return Values(Tensor.of(values), Tensor.of(np.take_along_axis(tokens, order, -1)))


def _verified(engine: Engine, segment: StepSegment, logits: DeviceArray, sampler: Sampler | None) -> Sampled:
    """Verify a speculative draft. Each token is chosen as it would be alone, so only its timing changes."""
    assert segment.tokens
    samples = []
    for row, guess in enumerate([*segment.tokens[1:], None]):
        samples.append(_sampled(engine, sample(engine, sampler, logits[row], segment.start + row, b"")))
        if samples[-1].token != guess:
            break
    return replace(samples[0], further=tuple(samples[1:]))


def _sampled(engine: Engine, readout: PendingReadout) -> Sampled:
    chosen, *others = zip(
        engine.fetch(readout.tokens).tolist(), engine.fetch(readout.values).tolist(), strict=True
    )
    if math.isnan(chosen[1]):
        raise RequestError(NOT_FINITE)
    return Sampled(*chosen, alternatives=tuple(sorted(others, key=lambda other: (-other[1], other[0]))))


def likeliest(engine: Engine, command: Unembed) -> list[Found]:
    """The logit lens, as `LensRequest` describes it."""
    xp, count = engine.xp, command.top_k
    logits = SupportsProbes.require(engine).unembed(command.residuals.floats(), command.adapter)
    chosen = xp.argpartition(logits, logits.shape[-1] - count, axis=-1)[:, -count:]
    own = engine.fetch(xp.take_along_axis(logits, chosen, axis=-1))
    logprobs = engine.fetch(xp.take_along_axis(log_softmax(xp, logits), chosen, axis=-1))
    arrays = {"tokens": engine.fetch(chosen).astype(np.int64), "probs": np.exp(logprobs), "logits": own}
    order = np.lexsort((arrays["tokens"], -own))
    arrays = {name: np.take_along_axis(each, order, -1) for name, each in arrays.items()}
    arrays["ranks"] = _ranks(arrays["logits"], own)
    return [Found(name, 0, Tensor.of(each)) for name, each in arrays.items()]


def _ranks(logits: Floats, rivals: Floats) -> NDArray[np.int64]:
    """For each of `logits`, how many of its row's `rivals` are larger. NaN has the rank -1."""
    larger = [np.searchsorted(np.sort(-others), -own) for own, others in zip(logits, rivals, strict=True)]
    return np.where(np.isnan(logits), -1, larger).astype(np.int64)
