"""The `mlx` engine against stock mlx-lm: what our machinery costs, and what BLAS and batches gain."""

import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import exo_jupyter as exo
from benchmarks.batching import decode_rate
from benchmarks.figures import NEW_TOKENS, PROMPT_TOKENS, SMALL, Figure, medians, random_tokens
from benchmarks.speed import time_a_stream, time_stock
from exo_jupyter.conformance.checkpoints import write_random
from exo_jupyter.protocol.llm.sampling_params import Sampling

_STEP_SECONDS = 0.005  # as a small model's on a Mac
_LAYERS = 28  # as in a model of 3B
_SAMPLINGS = {
    "": None,
    ", with greedy choices": Sampling(seed=0, temperature=0),
    ", with top-p sampling": Sampling(seed=0, temperature=0.7, top_p=0.9),
}


def overhead(rounds: int) -> Iterator[Figure]:
    """No matrix is large enough to go to BLAS."""
    prompt = [token % 256 for token in random_tokens(16)]
    with tempfile.TemporaryDirectory() as scratch:
        trial = str(write_random(Path(scratch, "trial"), layers=6, hidden=128))
        quickest = max(time_stock(trial, prompt, 256)["decode"] for _ in range(3))  # noise only slows
        layers = max(1, round(6 * _STEP_SECONDS * quickest))
        folder = str(write_random(Path(scratch, "tiny"), layers=layers, hidden=128))
        with exo.load(folder, engine="mlx") as model:
            runs = [
                (time_a_stream(model, prompt, 256)["decode"], time_stock(folder, prompt, 256)["decode"])
                for _ in range(rounds)
            ]
    ours, stock = medians(runs)
    yield Figure("Decode of a tiny model on `mlx`, tokens/s, against mlx-lm", ours, stock, at_least=0.9)
    yield Figure(
        "What we add to each of its tokens, µs, against 500",
        1e6 / ours - 1e6 / stock,
        500,
        -math.inf,
        at_most=1,
    )


def operations(rounds: int) -> Iterator[Figure]:
    """What a decode step builds, as Metal would count it. It is the same in every round."""
    # Only this section runs the engine in the benchmark's own process.
    from tests.engines.mlx.architectures import write_checkpoint
    from tests.engines.mlx.pipeline import load_shard
    from tests.support.mlx_operations import step_operations

    for name in ("llama", "qwen3_moe"):
        with tempfile.TemporaryDirectory() as scratch:
            engine = load_shard(write_checkpoint(name, scratch, num_hidden_layers=_LAYERS), range(_LAYERS))
        for words, sampling in _SAMPLINGS.items():
            many, one = (step_operations([engine], lengths, sampling)[0] for lengths in (range(1, 33), [16]))
            title = f"Operations in a step of 32 sequences of {name}{words}, against one"
            yield Figure(title, many, one, at_most=1.5)


def products(rounds: int) -> Iterator[Figure]:
    prompt, few = random_tokens(PROMPT_TOKENS), NEW_TOKENS // 4
    with exo.load(SMALL, engine="mlx") as model:
        runs = [(time_a_stream(model, prompt, few), time_stock(SMALL, prompt, few)) for _ in range(rounds)]
        batches = [(decode_rate(model, 8, 16, few), decode_rate(model, 1, 16, few)) for _ in range(rounds)]
    for phase in ("prefill", "decode"):
        rates = medians([(ours[phase], stock[phase]) for ours, stock in runs])
        yield Figure(f"{phase.capitalize()} on `mlx`, tokens/s, against mlx-lm", *rates, at_least=1)
    yield Figure("Decode of 8 requests on `mlx`, tokens/s, against one", *medians(batches), at_least=3)
