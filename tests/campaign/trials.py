"""One fault at a time, against a model on three hosts, with all that must hold afterwards."""

import contextlib
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

import exo_jupyter as exo
from exo_jupyter.client import loading
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance import checkpoints
from exo_jupyter.protocol.llm.requests import Prefilled
from tests.campaign.faults import faults_of, job_processes
from tests.support.lab import UCX_OVER_TCP, Lab
from tests.support.processes import alive, eventually

PHASES = ("load", "prefill", "decode")
LIMIT_SECONDS = 15  # to notice a fault, and for the old processes to be gone
HANG_SECONDS = 120

_PROMPTS = {"load": [5] * 20, "prefill": Random(0).choices(range(256), k=4000), "decode": [7] * 20}
_TOKENS = {"load": 20, "prefill": 20, "decode": 1000}


@dataclass
class Trial:
    phase: str
    kind: str
    done: str = ""
    noticed: float = 0.0  # seconds after the fault
    cleared: float = 0.0
    problem: str = ""


def schedule(count, seed, transport):
    """Every pair of a phase and a fault once, in a random order, and then again."""
    random, pairs = Random(seed), []
    every = [(phase, kind) for phase in PHASES for kind in (*faults_of(transport), "cancel")]
    while len(pairs) < count:
        pairs += random.sample(every, len(every))
    return pairs[:count]


def run_campaign(transport, count, seed):
    """In a lab of its own. Prints each trial as it ends, and returns them all."""
    trials = []
    with Lab() as lab, lab.manager(UCX_OVER_TCP), tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(lab, Path(folder), seed, transport)
        for number, pair in enumerate(schedule(count, seed, transport), 1):
            trials.append(trial := campaign.run(*pair))
            if not trial.problem and trial.cleared > LIMIT_SECONDS:
                trial.problem = f"over {LIMIT_SECONDS} s"
            what = f"{transport:9} seed {seed:2} {number:2} {trial.phase:8} {trial.done or trial.kind:28}"
            times = f"noticed in {trial.noticed:.1f} s, cleared in {trial.cleared:.1f} s"
            print(f"{what} {times}  {trial.problem or 'ok'}", flush=True)
    return trials


class Campaign:
    """Use it inside `lab.manager()`. A failed trial has a `problem`, and leaves the lab in order."""

    def __init__(self, lab, folder, seed, transport):
        self._lab, self._random, self._transport = lab, Random(seed), transport
        self._folder = checkpoints.write_random(folder / "victim", layers=6, context=8192)
        self._hosts = [exo.Host(machine.address, python=machine.python) for machine in lab.workers]
        self._threads = ThreadPoolExecutor()
        with exo.load(self._folder, hosts=["localhost"]) as undisturbed:
            self._expected = {phase: self._ask(undisturbed, phase).result() for phase in PHASES}

    def run(self, phase, kind):
        trial = Trial(phase, kind)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", exo.RestartWarning)
                warnings.filterwarnings("ignore", ".*listens on every interface")
                self._during_load(trial) if phase == "load" else self._during_request(trial)
        except (AssertionError, TimeoutError, exo.ExoError) as error:
            log = "\n".join(f"    {line.rank} {line.text}" for line in loading.logs("victim")[-30:])
            trial.problem = f"{type(error).__name__}: {error}\n{log}"
        self._lab.repair()
        if trial.problem:
            self.unload()
        return trial

    def unload(self):
        for model in exo.models():
            model.unload()

    def _load(self):
        options = {"ranks": 3, "threads": 1, "restarts": 1000, "transport": self._transport}
        return exo.load(self._folder, hosts=self._hosts, **options)

    def _ask(self, model, phase):
        return model.stream(_PROMPTS[phase], max_tokens=_TOKENS[phase], ignore_eos=True, temperature=0)

    def _check_answer(self, stream, phase):
        reply, expected = self._threads.submit(stream.result).result(HANG_SECONDS), self._expected[phase]
        assert (reply.tokens, reply.text) == (expected.tokens, expected.text), "the reply has changed"
        assert reply.usage == expected.usage, f"{reply.usage}, and not {expected.usage}"

    def _during_request(self, trial):
        if any(len(model.ranks) < 3 for model in exo.models()):
            self.unload()
        model = self._load()
        model.clear_prefixes()  # the last trial's would spare this one its prefill
        stream = self._ask(model, trial.phase)
        if trial.phase == "decode":
            for _ in range(self._random.randint(1, 200)):
                next(stream)
        else:
            done = self._random.randint(1, 1000)
            eventually(
                lambda: any(
                    isinstance(item, Prefilled) and item.done >= done for item in inner(stream).inbox.items
                )
            )
        if trial.kind == "cancel":
            return self._cancel(trial, model, stream)
        before, restarts = job_processes(self._lab), inner(model).info().restarts
        began = self._inject(trial)
        assert not inner(stream).inbox.closed, "the request ended before the fault"
        self._await_consequences(trial, began, before, lambda: inner(model).info().restarts > restarts)
        return self._check_answer(stream, trial.phase)

    def _cancel(self, trial, model, stream):
        trial.done = "cancelled"
        stream.cancel()
        reply = self._threads.submit(stream.result).result(HANG_SECONDS)
        assert reply.finish_reason == "cancelled"
        assert reply.tokens == self._expected[trial.phase].tokens[: len(reply.tokens)]
        model.clear_prefixes()
        eventually(lambda: not any(rank.cache_bytes for rank in model.ranks), LIMIT_SECONDS)
        self._check_answer(self._ask(model, "load"), "load")

    def _during_load(self, trial):
        """A load may fail, or get through and then recover; it may not hang or leave anything."""
        self.unload()
        if self._random.random() < 0.5:  # so that files are on their way too
            self._random.choice(self._lab.workers).clear_caches()
        load = self._threads.submit(self._load)
        (model,) = eventually(exo.models)
        stage = self._random.choice(["hosts", "plan", "rank 0", "rank 0"])
        eventually(
            lambda: any(each.label.startswith(stage) for each in inner(model).info().stages) or load.done(),
            90,
        )
        time.sleep(self._random.uniform(0, 1.5))
        if trial.kind == "cancel":
            trial.done, began = "cancelled", time.monotonic()
            before = job_processes(self._lab)
            model.unload()
        else:
            began, before = self._inject(trial), job_processes(self._lab)
        if trial.kind == "cut_link":  # nothing is amiss until ranks use it
            eventually(lambda: any(rank.pid for rank in model.ranks) or load.done(), 90)
            began = time.monotonic()
        self._await_consequences(trial, began, before, lambda: _is_disturbed(model))
        with contextlib.suppress(exo.LoadError):
            self._check_answer(self._ask(load.result(HANG_SECONDS), "load"), "load")
        self.unload()
        eventually(lambda: not job_processes(self._lab), LIMIT_SECONDS)

    def _inject(self, trial):
        trial.done = eventually(lambda: faults_of(self._transport)[trial.kind](self._lab, self._random), 90)
        return time.monotonic()

    def _await_consequences(self, trial, began, before, is_noticed):
        """The network stays broken meanwhile, so a host that is cut off has to clear up by itself."""
        eventually(is_noticed, HANG_SECONDS)
        trial.noticed = time.monotonic() - began
        with contextlib.suppress(AssertionError):
            eventually(lambda: not alive(process for _, process in before), 2 * LIMIT_SECONDS)
        trial.cleared = time.monotonic() - began
        left = [process.cmdline() for process in alive(process for _, process in before)]
        assert not left, f"orphans: {left}"


def _is_disturbed(model):
    info = inner(model).info()
    return info.status in ("failed", "stopped") or info.restarts
