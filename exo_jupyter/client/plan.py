"""Tells what a load would do, without starting anything."""

import os
from dataclasses import dataclass
from typing import Any

import msgspec

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.loading import hub_settings
from exo_jupyter.client.model import rank_record
from exo_jupyter.client.presenter import Displayed, presenter
from exo_jupyter.client.rpc.connection import shared_connection
from exo_jupyter.config.load_options import load_options as checked_options
from exo_jupyter.protocol.messages.client import MakePlan
from exo_jupyter.protocol.plans import PlanInfo
from exo_jupyter.protocol.units import counted


@dataclass(frozen=True)
class PlannedRank:
    """One process that a load would start. Sizes are in bytes."""

    rank: int
    host: str
    layers: range
    engine: str
    threads: int
    memory: int  # the two below, working space and the process itself
    weight_bytes: int
    cache_bytes: int  # of one sequence that fills the context
    heads: range | None = None  # its query heads in a tensor split, where `layers` are all of them


@dataclass(frozen=True)
class PlannedHost:
    """A machine that the plan considered. Sizes are in bytes, and 0 if it could not be reached."""

    host: str
    total_memory: int
    usable_memory: int
    planned_memory: int
    left_out: str  # why it holds no layers; empty if it holds some


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Facade[tuple[str, PlanInfo]], Displayed):
    """Where a model's layers would go, as things stood when `plan` was called."""

    ranks: list[PlannedRank]  # if the model does not fit, the placement that comes closest
    hosts: list[PlannedHost]  # also those that are left out
    fits: bool
    problem: str  # the shortfall, and what would fit; empty if the model fits
    n_layers: int
    context: int  # the most tokens that a prompt and its reply could have together
    tokens_per_second: float  # expected of one stream with a short context; 0 if no speed was measured
    transport: str  # what would carry the ranks' traffic: "mpi", "encrypted" or "ucx"
    revision: str | None  # the commit on the Hub; None for a folder
    _inner: tuple[str, PlanInfo]  # the model's name, and the Manager's answer

    def __str__(self) -> str:
        return presenter().bundle_of(self)["text/plain"]

    def __repr__(self) -> str:
        name, _ = self._inner
        if not self.fits:
            return f"<Plan {name!r} does not fit: {self.problem}>"
        hosts = counted(len({rank.host for rank in self.ranks}), "host")
        placement = f"{counted(len(self.ranks), 'rank')} on {hosts}"
        speed = f", about {self.tokens_per_second:,.1f} tokens/s" if self.tokens_per_second else ""
        return f"<Plan {name!r} fits: {placement}, context {self.context:,}{speed}>"


def plan(source: str | os.PathLike[str], **load_options: Any) -> Plan:
    """What `load` would do now with the same arguments. It starts no rank and fetches no weights.

    A model that does not fit is no error: see `Plan.fits` and `Plan.problem`.

    Raises:
        LoadError: The model or a named host cannot be reached, or no amount of memory would help.
    """
    load_options.pop("replace", None)  # a plan always counts on the memory of a model that has its name
    options = checked_options({"source": source, **load_options})

    def made() -> Plan:
        return _plan_of(options.name, shared_connection().ask(MakePlan(options, hub_settings()), PlanInfo))

    doing = "reading its headers and measuring the hosts"
    return presenter().show_wait(f"Planning {options.name}", doing, made, keep=True)


def _plan_of(name: str, info: PlanInfo) -> Plan:
    return Plan(
        ranks=[rank_record(PlannedRank, each) for each in info.ranks],
        hosts=[msgspec.convert(each, PlannedHost, from_attributes=True) for each in info.hosts],
        fits=not info.problem,
        problem=info.problem,
        n_layers=info.n_layers,
        context=info.context,
        tokens_per_second=info.tokens_per_second,
        transport=info.transport.name,
        revision=info.revision,
        _inner=(name, info),
    )
