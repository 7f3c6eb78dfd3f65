"""What concurrent requests, more ranks and speculation gain."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import mean, median

import exo_jupyter as exo
from benchmarks.figures import LARGE, MEDIUM, PLAIN, SMALL, Figure, medians, random_tokens, size_of
from benchmarks.tcp import over_tcp
from exo_jupyter.client.facade import inner
from exo_jupyter.protocol.llm.requests import Emitted

# A virtual machine's two cores may share a real one for a second or two, so short replies would mislead.
_NEW_TOKENS = {MEDIUM: 64, LARGE: 32}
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


def pipeline(rounds: int) -> Iterator[Figure]:
    """Two ranks against one, with a thread each. Two separate models show what a second core can add."""
    for source in _NEW_TOKENS:
        with ExitStack() as stack:
            one, twin, two = (_load(stack, source, *each) for each in [("one", 1), ("twin", 1), ("two", 2)])
            yield from _pipeline_rows(source, one, twin, two, rounds)


def _pipeline_rows(
    source: str, one: exo.Model, twin: exo.Model, two: exo.Model, rounds: int
) -> Iterator[Figure]:
    new, title = _NEW_TOKENS[source], f"{size_of(source)}, tokens/s: 2 ranks against 1"
    with ThreadPoolExecutor(2) as pool:
        caches = list(pool.map(lambda model: model.prefill(random_tokens(256)), (one, twin, two)))
        list(pool.map(partial(_rewriting_rate, new=1), (one, two)))  # later rounds find the prompt cached
    many = partial(_steady_rate, streams=32, new=new)
    runs = [[_at_once(many, each) for each in (caches[2:], caches[:2], caches[:1])] for _ in range(rounds)]
    paired, apart, alone = medians(runs)
    yield Figure(f"Decode of 32 requests, {title}", paired, alone, at_least=1.75)
    yield Figure("The same on 2 separate models, which is the machine's ceiling", apart, alone)
    runs = [[_steady_rate(each, 1, new) for each in (caches[2], caches[0])] for _ in range(rounds)]
    yield Figure(f"Decode of one request, {title}", *medians(runs), at_least=0.95)
    runs = [[_rewriting_rate(model) for model in (two, one)] for _ in range(rounds)]
    yield Figure(f"One rewriting request, both speculating, {title}", *medians(runs), at_least=1.4)


def small_pipeline(rounds: int) -> Iterator[Figure]:
    """On the smallest model a hop weighs most, so it shows what prefill gains and what TCP costs."""
    with ExitStack() as stack:
        with over_tcp():
            far = _load(stack, SMALL, "far", 2, "mpi")
        models = _load(stack, SMALL, "two", 2), far, _load(stack, SMALL, "one", 1)
        for name, measure in [
            ("Prefill of 1,024 tokens", _prefill),
            ("Decode of one request", partial(decode_rate, streams=1)),
        ]:
            *rates, alone = medians([list(map(measure, models)) for _ in range(rounds)])
            for rival, rate in zip(("2 ranks", "2 ranks over TCP"), rates, strict=True):
                yield Figure(f"{name}, {size_of(SMALL)}, tokens/s: {rival} against 1", rate, alone)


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


def _load(stack: ExitStack, source: str, name: str, ranks: int, transport: str = "auto") -> exo.Model:
    model = exo.load(source, ranks=ranks, threads=1, name=name, transport=transport)
    return stack.enter_context(model)


def _steady_rate(prompt: exo.KVCache, streams: int, new: int) -> float:
    return steady_rate([prompt] * streams, new)


def steady_rate(prompts: Sequence[exo.KVCache], new: int) -> float:
    """From each reply's second token to its last, which is while the pipeline is full."""
    replies = [cache.stream(max_tokens=new, **PLAIN) for cache in [prompt.fork() for prompt in prompts]]
    seconds = []
    for reply in replies:
        reply.result()
        gaps = [each.seconds for each in inner(reply).inbox.items if isinstance(each, Emitted) and each.token]
        seconds.append(mean(gaps[2:]))
    return len(prompts) / median(seconds)  # the first few to arrive have some steps to themselves


def _rewriting_rate(model: exo.Model, new: int = 128) -> float:
    return model.generate(TASKS["rewriting code"][0], max_tokens=new, temperature=0).stats.generation_tps


def _at_once(measure: Callable[[exo.KVCache], float], prompts: list[exo.KVCache]) -> float:
    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(measure, prompts))
