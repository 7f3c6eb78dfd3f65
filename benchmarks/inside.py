"""What prefix reuse gains, and what looking inside a model costs."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

import exo_jupyter as exo
from benchmarks.figures import NEW_TOKENS, PROMPT_TOKENS, SMALL, Figure, medians, random_tokens, token_rate
from benchmarks.speed import arrivals
from exo_jupyter.engines.base import Engine, Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine

NAMES = "When {} and John went to the store, John gave a drink to"


def caches(rounds: int) -> Iterator[Figure]:
    with exo.load(SMALL, ranks=2) as model:
        first_tokens = [_first_tokens(model, seed) for seed in range(rounds)]
        name = "Time to the first token after 1,024 + 16 tokens, ms: cold, against a cached prefix"
        yield Figure(name, *medians(first_tokens), at_least=10)
        cache = model.prefill(random_tokens(4096))
        pairs = [
            (
                _milliseconds(cache.key_norms),
                _milliseconds(lambda: model.prefill(random_tokens(32), reuse=False)),
            )
            for _ in range(3 * rounds)
        ]
        name = "Key norms of a 4,096-token cache, ms, against prefilling 32 tokens"
        yield Figure(name, *medians(pairs), at_most=1)


def probes(rounds: int) -> Iterator[Figure]:
    disable_progress_bars()
    with exo.load(SMALL) as model:
        (rank,) = model.ranks
        folder = Path(snapshot_download(SMALL, allow_patterns="config.json"))
        engine = make_engine(
            rank.engine, Checkpoint(folder), Shard(rank.layers, threads=rank.threads), lambda *_: None
        )
        steer = [exo.Steer(15, [0.1] * 576)]
        runs = [
            (decode_rate(model), _bare_decode(engine), decode_rate(model, edits=steer))
            for _ in range(3 * rounds)
        ]
    plain, bare, steered = medians(runs)
    yield Figure("Decode with no probe, tokens/s, against a bare engine", plain, bare, at_least=0.9)
    yield Figure("Decode with a Steer, tokens/s, against none", steered, plain, at_least=0.9)

    with exo.load("openai-community/gpt2", ranks=2) as model:
        pairs = [(_milliseconds(lambda: _patch_every_head(model)) / 1000, 60) for _ in range(rounds)]
    yield Figure("Patching GPT-2's 144 heads one by one, s, against a minute", *medians(pairs), at_most=0.25)


def _milliseconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began)


def _first_tokens(model: exo.Model, seed: int) -> tuple[float, float]:
    """Two different questions on one text."""
    cold, warm = (random_tokens(1024, seed) + random_tokens(16, question) for question in (-10, -11))
    return (
        _milliseconds(lambda: model.generate(cold, max_tokens=1)),
        _milliseconds(lambda: model.generate(warm, max_tokens=1)),
    )


def decode_rate(model: exo.Model, **options: object) -> float:
    stream = model.stream(
        random_tokens(PROMPT_TOKENS),
        max_tokens=NEW_TOKENS + 1,
        ignore_eos=True,
        temperature=0,
        speculate=False,
        **options,
    )
    return token_rate(arrivals(stream))


def _bare_decode(engine: Engine) -> float:
    (logits,) = engine.forward([Segment(0, 0, random_tokens(PROMPT_TOKENS), [PROMPT_TOKENS - 1])])
    began = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS):
        (logits,) = engine.forward([Segment(0, position, [int(engine.fetch(logits).argmax())], [0])])
    return NEW_TOKENS / (time.perf_counter() - began)


def _patch_every_head(model: exo.Model) -> None:
    clean = model.trace(NAMES.format("Mary"), capture=["heads"])
    for layer in range(12):
        for head in range(12):
            patch = exo.Patch(layer, clean.heads[layer], heads=head)
            model.trace(NAMES.format("Anna"), capture=[], positions=[-1], edits=[patch])
