"""Runs the self-test's tokens through a loaded model, and says how far its numbers are from the reference."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.llm.kv_cache import Decide, Extend
from exo_jupyter.protocol.llm.requests import (
    Emitted,
    Generate,
    Logits,
    Output,
    Prefill,
    Rows,
    Token,
    TokenIds,
)
from exo_jupyter.protocol.llm.sampling_params import Sampling

REFERENCE = Path(__file__).with_name("reference.npz")
PROMPT_TOKENS = 48  # a GPU multiplies this many rows with other kernels than it does one


class Reference(NamedTuple):
    """The results that a trial must match, from transformers on PyTorch, in float32."""

    tokens: tuple[int, ...]  # a prompt, and its greedy continuation
    logits: Floats  # after each of them

    @classmethod
    def read(cls) -> "Reference":
        with np.load(REFERENCE) as stored:
            return cls(tuple(stored["tokens"].tolist()), stored["logits"])


async def compare(model: Deployment, reference: Reference) -> dict[str, float]:
    """The largest error of a logit in each way of running the model. One that is no number is infinite."""
    tokens, logits = reference
    prompt = TokenIds(tokens[:PROMPT_TOKENS])
    prefilled = _rows(await model.ask(Logits(prompt)))

    await model.ask(Prefill(1, prompt, reuse=False))
    decoded: list[Floats] = []
    for change_id, token in enumerate(tokens[PROMPT_TOKENS:]):
        decoded += _rows(await model.ask(Extend(1, (token,), "last", change_id=change_id)))
        await model.ask(Decide(1, change_id, keep=True))

    async def generate(start: int) -> float:
        greedy, length = Sampling(seed=0, temperature=0), len(tokens) - start
        work = Generate(TokenIds(tokens[:start]), greedy, max_tokens=length, ignore_eos=True, reuse=False)
        emitted = [each.token for each in await model.ask(work) if isinstance(each, Emitted) and each.token]
        return reply_error(emitted, start, reference)

    return {
        "prefill": _error(prefilled, logits[:PROMPT_TOKENS]),
        "decoding": _error(decoded, logits[PROMPT_TOKENS:]),
        "generation": await generate(PROMPT_TOKENS),  # alone, a GPU runs a step ahead
        "a batch": max(await all_of(generate(PROMPT_TOKENS + extra) for extra in range(3))),
    }


def reply_error(reply: Sequence[Token], start: int, reference: Reference) -> float:
    """How far its tokens fall short of the likeliest, and their logprobs are from the reference's.

    Rounding may decide a near tie the other way. From there on the reference says nothing.
    """
    if len(reply) != len(reference.tokens) - start:
        return math.inf
    found, wanted = [], []
    for position, token in enumerate(reply, start):
        row = reference.logits[position - 1]
        if not 0 <= token.id < len(row):
            return math.inf
        found += [token.logprob, row[token.id]]
        wanted += [row[token.id] - np.logaddexp.reduce(row), row.max()]
        if token.id != reference.tokens[position]:
            break
    return _error(found, np.array(wanted))


def _error(found: Sequence[Floats] | Sequence[float], wanted: Floats) -> float:
    if np.shape(found) != wanted.shape:
        return math.inf
    error = float(np.abs(np.array(found) - wanted).max())
    return math.inf if math.isnan(error) else error


def _rows(outputs: Sequence[Output]) -> list[Floats]:
    parts = (part for part in outputs if isinstance(part, Rows))
    rows = {
        index: row for part in parts for index, row in zip(part.indices, part.values.floats(), strict=True)
    }
    return [rows[index] for index in sorted(rows)]
