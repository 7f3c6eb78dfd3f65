"""Tells what a load would do, without starting anything."""

import os
from dataclasses import dataclass
from typing import Any

from exo_jupyter.client.facade import Facade
from exo_jupyter.client.loading import hub_settings
from exo_jupyter.client.presenter import presenter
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


class Plan(Facade[tuple[str, PlanInfo]]):
    """Where a model's layers would go, as things stood when `plan` was called."""

    def __init__(self, name: str, info: PlanInfo) -> None:
        self._inner = name, info
        self._name, self._info = name, info

    @property
    def ranks(self) -> list[PlannedRank]:
        """The ranks that would start; if the model does not fit, the placement that comes closest."""
        return [
            PlannedRank(
                each.rank,
                each.host,
                range(each.start, each.stop),
                each.engine,
                each.threads,
                each.memory,
                each.weight_bytes,
                each.cache_bytes,
                range(*each.portion.heads) if each.portion else None,
            )
            for each in self._info.ranks
        ]

    @property
    def hosts(self) -> list[PlannedHost]:
        """Every host that was considered, also those that are left out."""
        return [
            PlannedHost(each.host, each.total_memory, each.usable_memory, each.planned_memory, each.left_out)
            for each in self._info.hosts
        ]

    @property
    def fits(self) -> bool:
        return not self._info.problem

    @property
    def problem(self) -> str:
        """The shortfall, and what would fit. Empty if the model fits."""
        return self._info.problem

    @property
    def n_layers(self) -> int:
        return self._info.n_layers

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply could have together."""
        return self._info.context

    @property
    def tokens_per_second(self) -> float:
        """The speed to expect of one stream with a short context; 0 if none was measured."""
        return self._info.tokens_per_second

    @property
    def transport(self) -> str:
        """What would carry the ranks' traffic: "mpi", "encrypted" or "ucx"."""
        return self._info.transport.name

    @property
    def revision(self) -> str | None:
        """The commit on the Hub; None for a folder."""
        return self._info.revision

    def __str__(self) -> str:
        return presenter().bundle_of(self)["text/plain"]

    def __repr__(self) -> str:
        if not self.fits:
            return f"<Plan {self._name!r} does not fit: {self.problem}>"
        hosts = counted(len({rank.host for rank in self._info.ranks}), "host")
        placement = f"{counted(len(self._info.ranks), 'rank')} on {hosts}"
        speed = f", about {self.tokens_per_second:,.1f} tokens/s" if self.tokens_per_second else ""
        return f"<Plan {self._name!r} fits: {placement}, context {self.context:,}{speed}>"

    def _repr_mimebundle_(self, **selection: object) -> dict[str, str]:
        return presenter().bundle_of(self)


def plan(source: str | os.PathLike[str], **load_options: Any) -> Plan:
    """What `load` would do now with the same arguments. It starts no rank and fetches no weights.

    A model that does not fit is no error: see `Plan.fits` and `Plan.problem`.

    Raises:
        LoadError: The model or a named host cannot be reached, or no amount of memory would help.
    """
    load_options.pop("replace", None)  # a plan always counts on the memory of a model that has its name
    options = checked_options({"source": source, **load_options})

    def made() -> Plan:
        return Plan(options.name, shared_connection().ask(MakePlan(options, hub_settings()), PlanInfo))

    doing = "reading its headers and measuring the hosts"
    return presenter().show_wait(f"Planning {options.name}", doing, made, keep=True)
