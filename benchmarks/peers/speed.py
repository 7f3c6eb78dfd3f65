"""The `cpu` engine's speed against other programs, in turns, with the same checkpoint and threads."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import product

from benchmarks.figures import (
    GRANITE_MOE,
    LARGE,
    MEDIUM,
    NEW_TOKENS,
    OLMO,
    SMALL,
    Figure,
    Note,
    medians,
    random_tokens,
    size_of,
)
from benchmarks.peers import programs
from benchmarks.peers.processor import instructions
from benchmarks.peers.programs import LLAMA, OURS, PEERS, THREADS, WIDTHS
from benchmarks.peers.results import PHASES, faster_peer, record

_TARGETS = {16: (1.0, 1.2), 8: (1.2, 1.4), 4: (1.2, 1.8)}  # by bits, for each phase
_TARGETS_AGAINST_TRANSFORMERS = (1.2, 2.5)
_DTYPES = ("bfloat16", "float32")
_FLOAT32 = "exo-jupyter in float32"
_LONG_PROMPT_TOKENS = 2560


def against_peers(
    rounds: int, sources: Sequence[str] = (MEDIUM, LARGE), widths: Sequence[int] = (*WIDTHS,)
) -> Iterator[Figure | Note]:
    if not programs.installed():
        return
    from benchmarks.peers.plot import draw

    yield Note(f"The processor has {instructions()}")
    for source in sources:
        for bits in widths:
            yield from _compare(source, bits, rounds)
    if not draw():
        yield Note("docs/peers.svg is as it was: it takes both models at all widths, with the same rounds")


def against_transformers(
    rounds: int, sources: Sequence[str] = (GRANITE_MOE, OLMO)
) -> Iterator[Figure | Note]:
    """Without BF16 instructions PyTorch can be faster in float32, so it runs in that too."""
    if not programs.installed():
        return
    yield Note(f"The processor has {instructions()}")
    for source in sources:
        with ExitStack() as stack:
            running = {OURS: stack.enter_context(programs.ours(source))}
            running |= {dtype: stack.enter_context(programs.transformers(source, dtype)) for dtype in _DTYPES}
            programs.prepare(running, source, 16)
            # In float32 it reads twice the bytes for each new token, so a few show enough.
            runs = [programs.take_turns(running, turn, float32=8) for turn in range(rounds)]
        speeds = {name: medians([run[name] for run in runs]) for name in running}
        for index, phase in enumerate(PHASES):
            ours, narrow, wide = (speeds[name][index] for name in (OURS, *_DTYPES))
            title = f"{phase.capitalize()}, {size_of(source)}, bfloat16, tokens/s, against transformers"
            yield Figure(title, ours, narrow, _TARGETS_AGAINST_TRANSFORMERS[index])
            if wide > narrow:
                yield Figure("The same against transformers in float32, which is faster", ours, wide)


def after_a_long_prompt(
    rounds: int, sources: Sequence[str] = (SMALL, LARGE), widths: Sequence[int] = (*WIDTHS,)
) -> Iterator[Figure]:
    """Each program prefills once, and is rewound for every round."""
    if not programs.installed():
        return
    prompt, context = random_tokens(_LONG_PROMPT_TOKENS), _LONG_PROMPT_TOKENS + 256
    for source, bits in product(sources, widths):
        # The large model reads this prompt for minutes. At 4 bits our float32 cache weighs most against us.
        if source == LARGE and bits != min(widths):
            continue
        with (
            programs.ours(source, bits, context=context) as ours,
            programs.peer(LLAMA, source, bits, context) as peer,
        ):
            programs.prepare({OURS: ours, LLAMA: peer}, source, bits)
            cache, runs = ours.model.prefill(prompt), []
            peer.next_logits(prompt)
            for _ in range(rounds):
                rate = programs.rate_after(cache)
                _, theirs = peer.rates(prompt, NEW_TOKENS, cached=len(prompt) - 1)
                runs.append((rate, theirs))
        case = f"{size_of(source)}, {WIDTHS[bits]}"
        yield Figure(
            f"Decoding after {len(prompt):,} tokens, {case}, tokens/s, against {LLAMA}", *medians(runs), 1
        )


def _compare(source: str, bits: int, rounds: int) -> Iterator[Figure]:
    with ExitStack() as stack:
        running = {OURS: stack.enter_context(programs.ours(source, bits))}
        if bits == 16:
            running[_FLOAT32] = stack.enter_context(programs.ours(source, dtype="float32", name="float32"))
        running |= {name: stack.enter_context(programs.peer(name, source, bits)) for name in PEERS}
        programs.prepare(running, source, bits)
        runs = [programs.take_turns(running, turn) for turn in range(rounds)]
    speeds = {name: medians([run[name] for run in runs]) for name in running}
    record(
        source, bits, speeds, f"{THREADS} threads; medians of {rounds} alternating rounds; {instructions()}"
    )

    case = f"{size_of(source)}, {WIDTHS[bits]}"
    for index, phase in enumerate(PHASES):
        rates, faster = {name: each[index] for name, each in speeds.items()}, faster_peer(speeds, phase)
        (slower,) = set(PEERS) - {faster}
        title = f"{phase.capitalize()}, {case}, tokens/s, against {faster} ({slower}: {rates[slower]:,.1f})"
        yield Figure(title, rates[OURS], rates[faster], _TARGETS[bits][index])
        if _FLOAT32 in rates:
            yield Figure("The same with our default, float32", rates[_FLOAT32], rates[faster])
