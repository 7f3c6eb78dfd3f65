"""Turns the hosts and a user's options into slots: the places where a rank could run, each with an engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from exo_jupyter.planning.engine_choice import EngineChoice, RankChoice
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.plugins.selection import unfit_engines
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.agent import HostEngine
from exo_jupyter.protocol.model_spec import ModelFacts
from exo_jupyter.protocol.plans import PlannedRankInfo
from exo_jupyter.protocol.surveys import Surveyed


@dataclass(frozen=True, kw_only=True)
class HostOffer:
    """What a host has for the model that is being planned. Sizes are in bytes."""

    host: str
    total_memory: int
    usable_memory: int
    cores: int = 1
    slots: int = 1
    engines: Mapping[str, HostEngine] = field(compare=False)  # every one that the Jupyter machine knows
    latency: float = 0.0  # seconds; one way between two machines takes the mean of theirs


@dataclass(frozen=True)
class RankSlot:
    """A place where one rank could run."""

    machine: HostOffer
    engine: str
    threads: int
    sharers: int = 1  # the slots on its machine
    speed: float = 0.0  # bytes of weights a second, while decoding; 0 if not measured

    @property
    def gpu(self) -> str:
        """The kind that it would run on, if any."""
        return self.machine.engines[self.engine].gpu

    @property
    def shared_speed(self) -> float:
        """While its machine's other ranks work too. Each has its own cores, but a GPU has one memory bus."""
        return self.speed / self.sharers if self.gpu else self.speed

    def weight_scale(self, facts: ModelFacts) -> float:
        """What the chosen dtype does to the weights' size here."""
        engine = facts.engines[self.engine]
        return engine.gpu_weight_scale if self.gpu else engine.weight_scale


def latencies_of(delays: Mapping[tuple[str, str], float]) -> dict[str, float]:
    """Each host's `HostOffer.latency`, from the one-way delays between pairs of hosts.

    A link's delay is taken for the sum of its two ends' own, as through a switch, and the ends of the
    quickest link for equals. So a host on Wi-Fi is charged for its slow links, and its wired peers are not.
    """
    best: dict[str, float] = {}
    for pair, delay in delays.items():
        for host in pair:
            best[host] = min(delay, best.get(host, delay))
    quickest = min(best.values(), default=0.0)
    return {host: 2 * delay - quickest for host, delay in best.items()}


def engine_choice(
    options: LoadOptions,
    machines: Sequence[HostOffer],
    *,
    has_adapters: bool = False,
    too_large: Collection[str] = (),
) -> EngineChoice:
    """For the slots of `arrange`. Raises LoadError if a host lacks an engine that is asked for."""
    places, unfit = _places(options, machines), unfit_engines(options, has_adapters=has_adapters)
    unfit |= dict.fromkeys(too_large, "it would need more memory than there is")
    asked = options.engine * len(places) if len(options.engine) == 1 else options.engine
    ranks = zip(asked, places, strict=True)
    return EngineChoice(
        options, [RankChoice(name, each.host, each.engines, unfit) for name, (each, _) in ranks]
    )


class Arrangement(NamedTuple):
    slots: list[RankSlot]  # in pipeline order. A plan may use only some
    facts: ModelFacts  # as their engines together see the model
    note: str  # on the engines


def arrange(
    options: LoadOptions,
    machines: Sequence[HostOffer],
    surveyed: Surveyed,
    choice: EngineChoice | None = None,
) -> Arrangement:
    """By default, the engines are chosen for the options alone."""
    engines, notes = (choice or engine_choice(options, machines)).take(surveyed)
    facts = surveyed.facts(engines)
    slots = [
        RankSlot(machine, engine, _threads(engine, options.threads or machine.cores // count), count)
        for engine, (machine, count) in zip(engines, _places(options, machines), strict=True)
    ]
    if any(slot.gpu and slot.weight_scale(facts) > 1 for slot in slots):
        notes.append("A GPU holds the weights in float32 too, which widens them.")
    return Arrangement(slots, facts, " ".join(notes))


def _threads(engine: str, offered: int) -> int:
    return max(1, min(offered, declaration_of(engine).max_threads or offered))


def _places(options: LoadOptions, machines: Sequence[HostOffer]) -> list[tuple[HostOffer, int]]:
    """Each slot's machine, with the number of slots there."""
    counts = zip(machines, _counts(options, machines), strict=True)
    return [(machine, count) for machine, count in counts for _ in range(count)]


def _counts(options: LoadOptions, machines: Sequence[HostOffer]) -> list[int]:
    counts = [1] * len(machines)
    if options.ranks is None:
        return counts
    if options.split or len(options.engine) > 1:  # their entries go to the hosts in order
        counts = [int(index < options.ranks) for index in range(len(machines))]
    for _ in range(options.ranks - len(machines)):
        counts[max(range(len(machines)), key=lambda index: machines[index].slots / (counts[index] + 1))] += 1
    return counts


def narrowed(
    options: LoadOptions, ranks: Sequence[PlannedRankInfo], machines: Sequence[HostOffer]
) -> LoadOptions:
    """The options once hosts are lost: their first `ranks` move to hosts that had none, or are dropped."""
    hosts = {machine.host for machine in machines}
    surviving = sum(rank.host in hosts for rank in ranks)
    if options.ranks is None or surviving == len(ranks):
        return options
    if options.strategy == "tensor" and options.ranks > 1:  # only the plan knows which counts work
        return msgspec.structs.replace(options, ranks=None)
    fewer = msgspec.structs.replace(options, ranks=max(surviving, min(options.ranks, len(hosts))), split=None)
    if len(options.engine) == 1:
        return fewer
    # A rank keeps the engine that it was given, also if it moves, unless its new host lacks that.
    given: dict[str, list[str]] = {}
    for rank, engine in zip(ranks, options.engine, strict=True):
        given.setdefault(rank.host if rank.host in hosts else "", []).append(engine)
    engines = []
    for machine, _ in _places(fewer, machines):
        engine = (given.get(machine.host) or given[""] or ["auto"]).pop(0)
        engines.append(engine if engine in machine.engines and not machine.engines[engine].lack else "auto")
    return msgspec.structs.replace(fewer, engine=tuple(engines))
