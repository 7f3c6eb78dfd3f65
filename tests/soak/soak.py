"""Runs the mix from several kernels of one server, and compares what all processes hold before and after."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from exo_jupyter.conformance.checkpoints import write_random
from tests.support.jupyter import Server

_ROOT = Path(__file__).parents[2]
_NOISE = 8 << 20  # bytes by which an allocator's arenas may grow in a process that leaks nothing
_SETTLE_SECONDS = 10
# asyncio's bounded pool adds a thread when two jobs first overlap, which may be long after the warm-up.
_FULL_POOLS = """
import concurrent.futures, threading

class FullPool(concurrent.futures.ThreadPoolExecutor):
    def __init__(self, *given, **named):
        super().__init__(*given, **named)
        if named.get("thread_name_prefix") == "asyncio":
            together = threading.Barrier(self._max_workers)
            concurrent.futures.wait([self.submit(together.wait) for _ in range(self._max_workers)])

concurrent.futures.ThreadPoolExecutor = FullPool
"""


class Resources(NamedTuple):
    role: str
    memory: int  # resident bytes
    threads: int
    descriptors: int


class Outcome(NamedTuple):
    before: dict[int, Resources]  # by process id
    after: dict[int, Resources]
    problems: list[str]


def soak(folder, *, requests, cycles, kernels=4, seed=0):
    """A tenth as many requests and two cycles come first, so that imports and pools count as no growth."""
    tiny = str(write_random(folder / "tiny", context=20_000))
    (startup := folder / "startup").mkdir()
    (startup / "sitecustomize.py").write_text(_FULL_POOLS)
    path = os.pathsep.join(filter(None, [str(startup), str(_ROOT), os.environ.get("PYTHONPATH")]))
    with Server(folder, environment={"PYTHONPATH": path}) as server, contextlib.ExitStack() as stack:
        first, *_ = clients = [stack.enter_context(server.kernel()) for _ in range(kernels)]
        for kernel in clients:
            assert not kernel.run("from tests.soak import mix; import exo_jupyter as exo").error
        first.value(f"mix.load({tiny!r})")

        def work(count, loads, seed):
            calls = [f"mix.run('tiny', {count // kernels}, {seed + number})" for number in range(kernels)]
            with ThreadPoolExecutor(kernels) as pool:
                failures = list(pool.map(lambda kernel, call: kernel.value(call), clients, calls))
            for _ in range(loads // 2):
                first.value(f"mix.cycle({tiny!r}, 2)")
            first.value("exo.get('tiny').clear_prefixes()")
            held = first.value("[cache.kind for cache in exo.get('tiny').caches()]")
            return [each for some in failures for each in some] + [f"A {kind} is left." for kind in held]

        problems = work(max(requests // 10, 10 * kernels), 2, seed - kernels)
        before = resources(server.process.pid)
        problems += work(requests, cycles, seed)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while growth(before, after := resources(server.process.pid)) and time.monotonic() < deadline:
            time.sleep(0.5)
        return Outcome(before, after, problems + growth(before, after))


def resources(pid):
    found = {}
    for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            words = process.cmdline()[:4]
            role = process.cmdline()[words.index("-m") + 1] if "-m" in words else process.name()
            found[process.pid] = Resources(
                role, process.memory_info().rss, process.num_threads(), process.num_fds()
            )
    return found


def growth(before, after):
    problems = [f"There is a new process: {after[pid].role}." for pid in after.keys() - before.keys()]
    problems += [f"A process is gone: {before[pid].role}." for pid in before.keys() - after.keys()]
    for pid in before.keys() & after.keys():
        for field, allowed in [("memory", _NOISE), ("threads", 0), ("descriptors", 0)]:
            old, new = getattr(before[pid], field), getattr(after[pid], field)
            if new > old + allowed:
                problems.append(f"{after[pid].role} went from {old:,} to {new:,} in {field}.")
    return problems
