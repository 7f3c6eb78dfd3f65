"""Chooses the self-test's loads, makes each as a user's would be made, and gives the verdicts."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from exo_jupyter.cluster.hosts.engines import usable_engines
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.cluster.selftest.checkpoint import KV_HEADS, write_checkpoint
from exo_jupyter.cluster.selftest.comparison import Reference, compare
from exo_jupyter.cluster.tasks import all_of
from exo_jupyter.config.load_options import load_options
from exo_jupyter.plugins.registry import declaration_of, packages_of
from exo_jupyter.plugins.selection import default_engine
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.errors import ENGINE_DECLINED, ExoError, cause_of
from exo_jupyter.protocol.files import own_cache
from exo_jupyter.protocol.hosts import LOCALHOST, Host, is_local
from exo_jupyter.protocol.messages.agent import HostReport
from exo_jupyter.protocol.messages.client import Load, ModelRef
from exo_jupyter.protocol.messages.rank import Progress
from exo_jupyter.protocol.model_spec import Dtype, Strategy
from exo_jupyter.protocol.units import counted

NAME = "self-test"
# Of one logit, where the logits' standard deviation is 2.3. Each is several times what rounding causes on a
# CPU, since a GPU adds in another order.
TOLERANCES: dict[Dtype, float] = {"float32": 0.005, "bfloat16": 1.0}
_FOLDERS = {True: "quantised", False: "plain"}  # of the model, by whether an engine quantises
_STEP_SECONDS = 60
_REPORT = "Report this output to exo-jupyter's maintainers if it fails again."

Reports = Mapping[Host, HostReport]


class Trial(NamedTuple):
    """One load. In a split, each host has the engine that a load would give it by default."""

    hosts: tuple[Host, ...]
    dtype: Dtype
    engine: str | None = None  # of a single rank
    strategy: Strategy | None = None  # of a split


def host_trials(host: Host, report: HostReport) -> list[Trial]:
    """float32 shows a small error. bfloat16 has kernels of its own."""
    return [Trial((host,), dtype, engine) for engine in usable_engines(report) for dtype in TOLERANCES]


def split_trials(reports: Reports) -> list[Trial]:
    """Many hosts go in groups that overlap by one, since the model is small. A single host gets two ranks."""
    hosts, trials = tuple(reports), []
    for start in [0] if len(hosts) == 1 else range(0, len(hosts) - 1, KV_HEADS - 1):
        group = hosts[start : start + KV_HEADS]
        all_gpus = all(reports[host].gpu for host in group)
        for dtype in TOLERANCES:
            if dtype == "float32" or all_gpus:  # the default of most models there
                trials += [Trial(group, dtype, None, "pipeline"), Trial(group, dtype, None, "tensor")]
    return trials


async def self_test(
    reports: Reports,
    interface: str | None,
    hub_settings: Mapping[str, str],
    on_progress: Callable[[Progress], None],
    *,
    linked: bool,
) -> list[Check]:
    """Each host alone, and then together those whose default engine is right, if they are `linked`."""
    folder = own_cache() / NAME
    try:
        for quantised, name in _FOLDERS.items():
            await asyncio.to_thread(write_checkpoint, folder / name, quantised=quantised)
    except OSError as error:
        detail = f"its model cannot be written to {folder} ({cause_of(error)})"
        return [
            Check(LOCALHOST, NAME, "failed", detail, "Set XDG_CACHE_HOME to a folder that you can write to.")
        ]
    runner = _TrialRunner(folder, reports, interface, hub_settings, on_progress)

    async def alone(host: Host) -> dict[Trial, Check]:
        trials = host_trials(host, reports[host])
        return {trial: check for trial in trials if (check := await runner.run(trial))}

    checks = {trial: check for each in await all_of(map(alone, reports)) for trial, check in each.items()}
    wrong = {(trial.hosts[0], trial.engine) for trial, check in checks.items() if check.outcome != "ok"}
    right = {
        host: each for host, each in reports.items() if (host, default_engine(each.engines)) not in wrong
    }
    splits = [await runner.run(trial) for trial in split_trials(right) if linked]
    return [*checks.values(), *filter(None, splits)]


@dataclass(frozen=True)
class _TrialRunner:
    folder: Path
    reports: Reports
    interface: str | None
    hub_settings: Mapping[str, str]
    on_progress: Callable[[Progress], None]

    async def run(self, trial: Trial) -> Check | None:
        """None for a 16-bit type that the engine does not compute in."""
        subject, label = " ↔ ".join(host.address for host in trial.hosts), self._label(trial)
        self.on_progress(Progress(f"{NAME} on {subject}: {label}"))
        try:
            errors = await self._errors(trial)
        except ExoError as error:
            if error.code == ENGINE_DECLINED and trial.engine and not declaration_of(trial.engine).auto:
                fix = "Check it with `exo_jupyter.conformance` instead."
                untested = Check(subject, NAME, "warning", f"{label} was not tested. {error}", fix)
                return untested if trial.dtype == "float32" else None
            fix = f"Do what that says, and mend any other check that failed. {_REPORT}"
            return Check(subject, NAME, "failed", f"{label} does not run: {error}", fix)
        allowed = TOLERANCES[trial.dtype]
        if wrong := [f"{error:.2g} in {part}" for part, error in errors.items() if error > allowed]:
            detail = f"{label} gives wrong numbers: off by {', '.join(wrong)} ({allowed} is allowed)"
            return Check(subject, NAME, "failed", detail, f"{self._remedy(trial)} {_REPORT}")
        detail = f"{label}: within {max(errors.values()):.2g} of transformers' logits ({allowed} is allowed)"
        return Check(subject, NAME, "ok", detail)

    async def _errors(self, trial: Trial) -> dict[str, float]:
        """Under a Manager of its own, which no kernel sees, and which has no say over users' models."""
        options = load_options(
            {
                "source": self.folder / _FOLDERS[not trial.engine or declaration_of(trial.engine).quantises],
                "name": NAME,
                "hosts": [msgspec.structs.replace(host, slots=1) for host in trial.hosts],
                "interface": self.interface if not all(map(is_local, trial.hosts)) else None,
                "ranks": _ranks(trial),
                "strategy": trial.strategy,
                "engine": trial.engine,
                "dtype": trial.dtype,
                "restarts": 0,
                "step_timeout": _STEP_SECONDS,
            }
        )
        manager = Manager()
        try:
            await manager.load(Load(options, "never", dict(self.hub_settings)))
            return await compare(manager.find(ModelRef(NAME)), Reference.read())
        finally:
            await manager.close()

    def _label(self, trial: Trial) -> str:
        if trial.strategy:
            kind = "tensor split" if trial.strategy == "tensor" else "pipeline"
            return f"a {kind} of {counted(_ranks(trial), 'rank')} in {trial.dtype}"
        device = "GPU" if self.reports[trial.hosts[0]].engines[str(trial.engine)].gpu else "CPU"
        return f"{trial.engine} on the {device} in {trial.dtype}"

    def _remedy(self, trial: Trial) -> str:
        if trial.strategy:
            other = "tensor" if trial.strategy == "pipeline" else "pipeline"
            return (
                f"Each host is right alone, so do not trust strategy='{trial.strategy}' on these: use one "
                f"rank, or strategy='{other}' if that passed."
            )
        host = trial.hosts[0]
        report = self.reports[host]
        libraries = packages_of([str(trial.engine)])
        versions = ", ".join(
            f"{name} {report.packages[name]}" for name in libraries if name in report.packages
        )
        reinstall = (
            "install exo-jupyter and its dependencies again, in a new environment"
            if is_local(host)
            else f"run `%exo hosts setup {host.address}`"
        )
        is_cuda = report.engines[str(trial.engine)].gpu == "CUDA"
        tf32 = " Unset any variable there that turns TF32 on, such as MLX_ENABLE_TF32." if is_cuda else ""
        return (
            f"Do not trust this engine there ({versions}, {report.platform}): load with an engine= and "
            f"dtype= that passed, or leave the host out. To mend it, {reinstall}.{tf32}"
        )


def _ranks(trial: Trial) -> int:
    return max(2, len(trial.hosts)) if trial.strategy else 1
