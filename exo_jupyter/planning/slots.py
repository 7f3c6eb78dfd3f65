"""Turns the hosts and a user's options into slots: the places where a rank could run, each with an engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.model_spec import ModelFacts
from exo_jupyter.protocol.plans import PlannedRankInfo


@dataclass(frozen=True, kw_only=True)
class HostOffer:
    """What a host has for the model that is being planned. Sizes are in bytes."""

    host: str
    total_memory: int
    usable_memory: int
    cores: int = 1
    slots: int = 1
    gpu: bool = False
    has_cpu_engine: bool = True
    latency: float = 0.0  # seconds; one way between two machines takes the mean of theirs

    @property
    def prefers_mlx(self) -> bool:
        return self.gpu or not self.has_cpu_engine


@dataclass(frozen=True)
class RankSlot:
    """A place where one rank could run."""

    machine: HostOffer
    engine: str
    threads: int
    sharers: int = 1  # the slots on its machine
    speed: float = 0.0  # bytes of weights a second, while decoding; 0 if not measured

    @property
    def on_gpu(self) -> bool:
        return self.machine.gpu and self.engine == "mlx"

    @property
    def shared_speed(self) -> float:
        """While its machine's other ranks work too. Each has its own cores, but a GPU has one memory bus."""
        return self.speed / self.sharers if self.on_gpu else self.speed

    def weight_scale(self, facts: ModelFacts) -> float:
        """What the chosen dtype does to the weights' size here."""
        engine = facts.engines[self.engine]
        return engine.gpu_weight_scale if self.machine.gpu else engine.weight_scale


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


def arrange(
    options: LoadOptions, machines: Sequence[HostOffer], facts: ModelFacts
) -> tuple[list[RankSlot], str]:
    """The slots in pipeline order, of which a plan may use only some; and a note on the engines."""
    counts = _counts(options, machines)
    places = [(machine, count) for machine, count in zip(machines, counts, strict=True) for _ in range(count)]
    choices = options.engine * len(places) if len(options.engine) == 1 else options.engine
    engines = [
        choose_engine(choice, machine, facts) for choice, (machine, _) in zip(choices, places, strict=True)
    ]
    note = ""
    if "cpu" in facts.declined and "auto" in choices and not all(each.prefers_mlx for each in machines):
        note = f"The cpu engine declined this model: {facts.declined['cpu']}."
    if "mlx" in facts.declined and "auto" in choices and any(each.gpu for each in machines):
        note = facts.declined["mlx"]
    if len(set(engines)) > 1 and options.strategy == "tensor":
        note = "The ranks of a tensor split all use one engine, and some of these hosts need mlx."
        engines = ["mlx"] * len(places)
    slots = [
        RankSlot(machine, engine, options.threads or max(1, machine.cores // count), count)
        for engine, (machine, count) in zip(engines, places, strict=True)
    ]
    if any(slot.machine.gpu and slot.weight_scale(facts) > 1 for slot in slots):
        note = f"{note} A GPU holds the weights in float32 too, which widens them.".lstrip()
    return slots, note


def _counts(options: LoadOptions, machines: Sequence[HostOffer]) -> list[int]:
    counts = [1] * len(machines)
    if options.ranks is None:
        return counts
    if options.split or len(options.engine) > 1:  # their entries go to the hosts in order
        counts = [int(index < options.ranks) for index in range(len(machines))]
    for _ in range(options.ranks - len(machines)):
        counts[max(range(len(machines)), key=lambda index: machines[index].slots / (counts[index] + 1))] += 1
    return counts


def choose_engine(choice: str, machine: HostOffer, facts: ModelFacts) -> str:
    if choice == "auto":
        mlx_first = machine.prefers_mlx and not ("mlx" in facts.declined and machine.has_cpu_engine)
        choice = "mlx" if mlx_first or "cpu" in facts.declined else "cpu"
    if choice == "mlx" and "mlx" in facts.declined:
        raise LoadError(f"{facts.declined['mlx']} On Linux, engine='cpu' runs this one.")
    if choice == "cpu" and "cpu" in facts.declined:
        raise LoadError(
            f"The cpu engine cannot run this model: {facts.declined['cpu']}. Use engine='auto' or 'mlx'."
        )
    if choice == "cpu" and not machine.has_cpu_engine:
        raise LoadError(f"{machine.host} has no cpu engine, which needs Linux and numba. Use engine='auto'.")
    return choice


def narrowed(options: LoadOptions, ranks: Sequence[PlannedRankInfo], hosts: Collection[str]) -> LoadOptions:
    """The options once hosts are lost: their first `ranks` move to hosts that had none, or are dropped."""
    surviving = sum(rank.host in hosts for rank in ranks)
    if options.ranks is None or surviving == len(ranks):
        return options
    if options.strategy == "tensor" and options.ranks > 1:  # only the plan knows which counts work
        return msgspec.structs.replace(options, ranks=None)
    return msgspec.structs.replace(
        options,
        ranks=max(surviving, min(options.ranks, len(hosts))),
        split=None,
        engine=options.engine if len(options.engine) == 1 else ("auto",),
    )
