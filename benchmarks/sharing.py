"""What one client's requests and caches cost another's, and how much memory caches take."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from multiprocessing.pool import Pool
from statistics import median

import numpy as np
import psutil

import exo_jupyter as exo
from benchmarks.figures import PLAIN, SMALL, Figure, divergences, medians, random_tokens
from exo_jupyter.client.facade import inner
from exo_jupyter.client.rpc import connection
from exo_jupyter.cluster.service import Service
from exo_jupyter.protocol.messages.client import SOCKET_VARIABLE

_CONTEXT = 2048
_CHAINED = {
    f"d{n}": {"type": "object", "properties": {"x": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(2000)
}
_WORDS = "The quick brown fox jumps over the lazy dog. "
WORST: dict[str, Callable[[exo.Model], object]] = {
    "2,000 chained $defs": lambda model: model.generate(
        "Hi", schema={"$defs": _CHAINED | {"d2000": {"type": "string"}}, "$ref": "#/$defs/d0"}, max_tokens=4
    ),
    "10,000 optional properties": lambda model: model.generate(
        "Hi", schema={"type": "object", "properties": {f"p{n}": {} for n in range(10_000)}}, max_tokens=4
    ),
    "a first schema": lambda model: model.generate("Hi", schema={"type": "boolean"}, max_tokens=4),
    "tokenising 2,000,000 characters": lambda model: model.tokenize((_WORDS * 50_000)[:2_000_000]),
    "extending by 2,100,000 characters": lambda model: model.prefill("Hi").extend(
        (_WORDS * 50_000)[:2_100_000]
    ),
    "1,000 edits of the prompt": lambda model: model.generate(
        "Hi there", max_tokens=16, edits=[exo.Steer(n % 30, [0.0] * 576, positions=[0]) for n in range(1000)]
    ),
    "1,000 forks": lambda model: (cache := model.prefill("Hi"), [cache.fork() for _ in range(1000)]),
    "20 rounds of a 1 MB Patch": lambda model: _patch_and_rewind(model.prefill("Hi"), 20),
}


def fairness(rounds: int) -> Iterator[Figure]:
    with _shared() as service, exo.load(SMALL) as model:
        other = exo.Model(connection.Connection(service.connect()), inner(model).info())
        steps = [_steps_behind(model, other, head_start) for head_start in (1, 20) for _ in range(rounds)]
    name = "Steps to the first token of a short request behind another client's 120, at worst, against 10"
    yield Figure(name, max(steps), 10, at_most=1)

    (rank,) = exo.plan(SMALL, context=_CONTEXT).ranks
    host = exo.Host("localhost", memory=rank.memory + rank.cache_bytes)
    with exo.load(SMALL, context=_CONTEXT, hosts=[host]) as model, contextlib.ExitStack() as stack:
        streams = [stack.enter_context(model.stream(random_tokens(16, n), **PLAIN)) for n in range(32)]
        for _ in zip(range(200), streams[0], strict=False):
            pass
        started = sum(bool(inner(stream).so_far().tokens) for stream in streams)
    yield Figure(
        "Requests without max_tokens that start where two contexts fit, of 32", started, 32, at_least=1
    )


def forks(rounds: int) -> Iterator[Figure]:
    with exo.load(SMALL) as model:
        process = psutil.Process(model.ranks[0].pid)
        model.map([random_tokens(256, n) for n in range(24)], max_tokens=2, progress=False, **PLAIN)
        before, cache = process.memory_info().rss, model.prefill(random_tokens(1000), reuse=False)
        copies = [cache.fork() for _ in range(24)]
        for stream in [copy.stream(max_tokens=16, temperature=1, ignore_eos=True) for copy in copies]:
            stream.result()
        name = "Resident MB of 1,000 tokens and 24 forks with 16 more each, against one such cache"
        yield Figure(name, (process.memory_info().rss - before) / 1e6, cache.nbytes / 1e6, at_most=3)

        cache, runs = model.prefill(random_tokens(2000)), []
        for _ in range(rounds):
            copies = [cache.fork() for _ in range(1000)]
            among = _one_token(model)
            for copy in copies:
                copy.free()
            runs.append((among, _one_token(model)))
    yield Figure("A 1-token request among 1,000 idle forks, ms, against none", *medians(runs), at_most=1.1)


def isolation(rounds: int) -> Iterator[Figure]:
    with _shared(), exo.load(SMALL) as model, multiprocessing.get_context("spawn").Pool(1) as other_client:
        other_client.apply(_send, (model.name, ""))
        for name in WORST:
            # Only a model's first schema pays for reading its vocabulary.
            runs = [_gaps(model, other_client, name) for _ in range(1 if "first" in name else rounds)]
            title = f"A stream's longest gap beside {name}, ms, against its step"
            yield Figure(title, *medians(runs), at_most=5)


def cache_bits(rounds: int) -> Iterator[Figure]:
    question = [{"role": "user", "content": "Write a long essay on the history of lighthouses."}]
    with contextlib.ExitStack() as stack:
        models = {
            bits: stack.enter_context(exo.load(SMALL, cache_bits=bits, name=f"{bits}"))
            for bits in (None, 16, 8)
        }
        essay = models[None].generate(question, max_tokens=1000, temperature=0.8, seed=0, ignore_eos=True)
        text = [*models[None].tokenize(question), *essay.tokens][:1024]
        caches = {bits: model.prefill(text) for bits, model in models.items()}
        logits = {bits: model.logits(text) for bits, model in models.items()}
        rates = {bits: list[float]() for bits in models}
        for _ in range(rounds):
            for bits, cache in caches.items():
                rates[bits].append(cache.fork().generate(max_tokens=64, **PLAIN).stats.generation_tps)
        for bits in (16, 8):
            sizes = caches[None].nbytes / 1e6, caches[bits].nbytes / 1e6
            yield Figure(
                f"MB of 1,024 tokens in float32, against {bits} bits", *sizes, at_least=3.5 * (bits == 8)
            )
            divergence = divergences(logits[None], logits[bits]) * 1e6
            name = f"KL from float32 at {bits} bits, millionths of a nat: the largest, against the mean"
            yield Figure(name, divergence.max(), divergence.mean())
            name = f"Decode after 1,024 tokens at {bits} bits, tokens/s, against float32"
            yield Figure(name, median(rates[bits]), median(rates[None]))


@contextlib.contextmanager
def _shared() -> Iterator[Service]:
    """A Manager that several clients reach, as they do a Jupyter server's."""
    service, before = Service(), connection._shared
    os.environ[SOCKET_VARIABLE], connection._shared = str(service.submit(service.listen()).result()), None
    try:
        yield service
    finally:
        del os.environ[SOCKET_VARIABLE]
        connection._shared = before
        service.close().result()


def _steps_behind(model: exo.Model, other: exo.Model, head_start: int) -> int:
    """The first long request gets one token in each step, and so counts them."""
    with contextlib.ExitStack() as stack:
        long = (model.stream(random_tokens(64, n), max_tokens=2000, **PLAIN) for n in range(120))
        first, *_ = map(stack.enter_context, long)
        for _ in zip(range(head_start), first, strict=False):
            pass
        before = len(inner(first).so_far().tokens)
        with other.stream(random_tokens(16, -1), max_tokens=2, **PLAIN) as short:
            next(short)
            return len(inner(first).so_far().tokens) - before


def _gaps(model: exo.Model, other_client: Pool, name: str) -> tuple[float, float]:
    """The longest while the other client sends its input, and the usual one before, in ms."""
    with model.stream(random_tokens(64), **PLAIN) as stream:
        calm = [time.perf_counter() for _ in zip(range(50), stream, strict=False)]
        times, sent = calm[-1:], other_client.apply_async(_send, (model.name, name))
        while not sent.ready():
            next(stream)
            times.append(time.perf_counter())
        sent.get()
    return 1000 * max(np.diff(times)), 1000 * median(np.diff(calm))


def _one_token(model: exo.Model) -> float:
    times = [time.perf_counter()]
    for seed in range(40):
        model.generate(random_tokens(1, seed), max_tokens=1)
        times.append(time.perf_counter())
    return 1000 * median(end - start for start, end in pairwise(times))


def _send(model: str, name: str) -> None:
    handle = exo.get(model)
    with contextlib.suppress(exo.RequestError):
        WORST[name](handle) if name else None


def _patch_and_rewind(cache: exo.KVCache, count: int) -> None:
    for _ in range(count):
        cache.extend([1], edits=[exo.Patch(n % 30, np.zeros(576)) for n in range(455)])
        cache.rewind(1)
