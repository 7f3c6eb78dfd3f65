"""What concurrent requests, more ranks and speculation gain."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import exo_jupyter as exo
from benchmarks.figures import LARGE, PLAIN, SMALL, Figure, medians, random_tokens, size_of
from benchmarks.tcp import over_tcp

# Tokens for each of many requests. The large model's are cut, so that three sets of its caches fit in 24 GB.
_LENGTHS = {SMALL: {"prompt": 256, "new": 64}, LARGE: {"prompt": 224, "new": 16}}
_FUNCTION = """def summarise(orders, discount):
    total = 0
    largest = None
    for order in orders:
        if order.quantity <= 0:
            raise ValueError("an order needs a positive quantity")
        price = order.unit_price * order.quantity
        if order.customer.is_member:
            price = price * (1 - discount)
        if largest is None or price > largest:
            largest = price
        total = total + price
    return {"total": total, "largest": largest, "count": len(orders)}
"""
TASKS = {
    "rewriting code": (f"{_FUNCTION}\n# The same function, with `total` renamed to `amount`:\ndef", 1.8),
    "free prose": ([{"role": "user", "content": "Write a story about a lighthouse keeper."}], 0.97),
}


def concurrency(rounds: int) -> Iterator[Figure]:
    for source, bits in ((SMALL, None), (SMALL, 4), (LARGE, None)):
        with exo.load(source, bits=bits) as model:
            runs = [[decode_rate(model, streams) for streams in (8, 1)] for _ in range(rounds)]
        case = size_of(source) + (f" at {bits} bits" if bits else "")
        yield Figure(f"Decode of 8 requests, {case}, tokens/s, against one", *medians(runs), at_least=3)


def pipeline(source: str, rounds: int) -> Iterator[Figure]:
    with ExitStack() as stack:

        def load(name: str, ranks: int, transport: str = "auto") -> exo.Model:
            return stack.enter_context(
                exo.load(source, ranks=ranks, threads=1, name=name, transport=transport)
            )

        with over_tcp():
            far = load("far", 2, "mpi")
        rivals = {"2 ranks": [load("two", 2)], "2 ranks over TCP": [far]}
        one = load("one", 1)
        if source == SMALL:  # two more sets of the large model's caches would need too much memory
            rivals["2 separate models"] = [one, load("twin", 1)]
        for name, measure, target in [
            ("Decode of 32 requests", partial(decode_rate, streams=32, **_LENGTHS[source]), 1.7),
            ("Prefill of 1,024 tokens", _prefill, 1.6),
            ("Decode of one request", partial(decode_rate, streams=1), 0.92),
        ]:
            turns = range(rounds * (3 if source == SMALL else 1))  # short runs are the noisiest
            runs = [[_at_once(measure, each) for each in (*rivals.values(), [one])] for _ in turns]
            *rates, alone = medians(runs)
            for (rival, models), rate in zip(rivals.items(), rates, strict=True):
                title = f"{name}, {size_of(source)}, tokens/s: {rival} against 1"
                yield Figure(title, rate, alone, at_least=target if len(models) == 1 else 0)


def speculation(rounds: int) -> Iterator[Figure]:
    with exo.load(SMALL) as model:
        for name, (prompt, target) in TASKS.items():
            runs = [
                tuple(
                    model.generate(prompt, max_tokens=128, temperature=0, speculate=on).stats.generation_tps
                    for on in (True, False)
                )
                for _ in range(3 * rounds)
            ]
            yield Figure(f"Speculation in {name}, tokens/s, against none", *medians(runs), at_least=target)


def queue(rounds: int) -> Iterator[Figure]:
    runs = []
    for count in (800, 80):
        with exo.load(SMALL, ranks=2) as model:
            began = time.perf_counter()
            model.map(
                [random_tokens(16, seed) for seed in range(count)], max_tokens=8, progress=False, **PLAIN
            )
            milliseconds = 1000 * (time.perf_counter() - began) / count
            time.sleep(1)  # for a heartbeat
            runs.append((milliseconds, sum(rank.peak_memory for rank in model.ranks) / 1e6))
    for name, long, short in zip(
        ("Time for each prompt, ms", "The ranks' peak memory, MB"), *runs, strict=True
    ):
        yield Figure(f"{name}: a `map` of 800 against 80", long, short, at_least=0.85, at_most=1.15)


def decode_rate(model: exo.Model, streams: int, prompt: int = 256, new: int = 64) -> float:
    """From a start signal on prompts that are already read, so that no prefill is counted."""
    caches = [model.prefill(random_tokens(prompt, 0))]
    caches += [caches[0].fork() for _ in range(streams - 1)]
    began = time.perf_counter()
    for stream in [cache.stream(max_tokens=new, **PLAIN) for cache in caches]:
        stream.result()
    return new * streams / (time.perf_counter() - began)


def _prefill(model: exo.Model) -> float:
    return model.generate(random_tokens(1024, 1), max_tokens=1, **PLAIN).stats.prompt_tps


def _at_once(measure: Callable[[exo.Model], float], models: list[exo.Model]) -> float:
    """Models that exchange nothing show how much the machine's second core can add at all."""
    with ThreadPoolExecutor(len(models)) as pool:
        return sum(pool.map(measure, models))
