"""Chooses each rank's engine, from what the hosts have and what the engines' surveys have found."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.plugins.selection import auto_order
from exo_jupyter.protocol.errors import ENGINE_DECLINED, LoadError
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.agent import HostEngine
from exo_jupyter.protocol.surveys import Order, Surveyed

Engines = Mapping[str, HostEngine]


class RankChoice:
    """The choice of one rank's engine.

    Attributes:
        order: The engines to survey until one accepts: those that it may take, then those that a refusal
            could recommend.
    """

    def __init__(
        self, asked: str, host: str, engines: Engines, unfit: Mapping[str, str], *, first: str | None = None
    ) -> None:
        """`asked` is a name or "auto", which tries `first` before its own order. `engines` are the host's."""
        self.asked, self.host, self.engines, self._unfit = asked, host, engines, unfit
        self._auto = list(dict.fromkeys(filter(None, [first, *auto_order(engines)])))
        if asked != "auto":
            declaration_of(asked)
            if (engine := engines[asked]).lack:
                remedy = engine.remedy or "Use engine='auto'."
                raise LoadError(f"The {asked} engine cannot run on {host}: {engine.lack}. {remedy}")
        fitting = [name for name in dict.fromkeys([*self._wanted(), *self._auto]) if name not in unfit]
        present = [name for name in fitting if not engines[name].lack]
        self.candidates = [name for name in present if name in self._wanted()]
        self.order: Order = (*present, *(name for name in fitting if engines[name].remedy))

    def take(self, surveyed: Surveyed) -> str:
        """The first candidate that has accepted the model. Raises LoadError if there is none."""
        if taken := next((name for name in self.candidates if name in surveyed.accepted), None):
            return taken
        if self.asked == "auto":
            names = sorted(self._auto, key=lambda name: bool(self.engines[name].lack))  # to end with a remedy
            lines = [f"{name}: {reason}" for name in names if (reason := self.why_not(name, surveyed))]
            raise LoadError(
                "\n".join([f"No engine on {self.host} can run this model.", *lines]), code=ENGINE_DECLINED
            )
        refusal = f"The {self.asked} engine cannot run this model: {self.why_not(self.asked, surveyed)}"
        raise LoadError(" ".join([refusal, *self._remedies(surveyed)]), code=ENGINE_DECLINED)

    def why_not(self, name: str, surveyed: Surveyed) -> str:
        """It ends as a sentence does. Empty if nothing is known against the engine, or nothing of use."""
        engine = self.engines[name]
        if engine.lack and (name in self._unfit or not engine.remedy):
            return ""
        reason = self._unfit.get(name) or surveyed.declined.get(name, "")
        if engine.lack and name in surveyed.accepted:
            reason = f"it would run this model, but {engine.lack} on {self.host}. {engine.remedy}"
        return reason if not reason or reason.endswith((".", "\n")) else f"{reason}."

    def notes(self, taken: str, surveyed: Surveyed) -> Iterator[str]:
        """Why `auto` has passed over the engines that it prefers, and a GPU that it leaves idle."""
        if self.asked != "auto":
            return
        for name in self._auto[: self._auto.index(taken)] if taken in self._auto else ():
            if not self.engines[name].lack and (reason := self.why_not(name, surveyed)):
                first, *output = reason.splitlines()  # of a survey that crashed, the last line says why
                yield " ".join(
                    [f"The {name} engine declined this model: {first}", *map(str.strip, output[-1:])]
                )
        for name, engine in self.engines.items():
            is_possible = not engine.lack and name not in self._unfit and name not in surveyed.declined
            if engine.gpu and is_possible and not self.engines[taken].gpu:
                yield f"engine={name!r} would use the {engine.gpu} GPU of {self.host}, unlike {taken}."

    def _wanted(self) -> list[str]:
        return self._auto if self.asked == "auto" else [self.asked]

    def _remedies(self, surveyed: Surveyed) -> Iterator[str]:
        for name in self.order:
            if name in surveyed.accepted and not self.engines[name].lack:
                yield f"Use engine='auto', or engine={name!r}, which runs it."
                return
        for name in self._auto:
            if name != self.asked and self.engines[name].lack and (reason := self.why_not(name, surveyed)):
                yield f"As for the {name} engine, {reason}"


class EngineChoice:
    """The choice of all ranks' engines. Have the survey work through `orders`, and then `take` them."""

    def __init__(self, options: LoadOptions, ranks: Sequence[RankChoice]) -> None:
        self._options, self._ranks = options, ranks

    def orders(self, surveyed: Surveyed) -> list[Order]:
        """Those that are not settled yet. What the answers are may make it necessary to ask more."""
        own = surveyed.unsettled(rank.order for rank in self._ranks)
        return own or surveyed.unsettled([self._common()] if self._clash(surveyed) else [])

    def take(self, surveyed: Surveyed) -> tuple[list[str], list[str]]:
        """Each rank's engine, and the sentences that say why. Raises LoadError if a rank can have none."""
        engines = [rank.take(surveyed) for rank in self._ranks]
        notes = []
        if clash := self._clash(surveyed):
            if common := next((name for name in self._common() if name in surveyed.accepted), None):
                engines, notes = [common] * len(engines), [f"{clash}, so all use {common}."]
            elif self._options.strategy == "tensor" or not surveyed.agree(engines):
                raise LoadError(f"{clash}. Name one engine, and hosts on which it runs this model.")
        for rank, engine in zip(self._ranks, engines, strict=True):
            notes += rank.notes(engine, surveyed)
        return engines, list(dict.fromkeys(notes))

    def _clash(self, surveyed: Surveyed) -> str:
        """Why the engines that the ranks would take, each for itself, do not go together."""
        engines = list(dict.fromkeys(rank.take(surveyed) for rank in self._ranks))
        if len(engines) == 1:
            return ""
        both = " and ".join(engines)
        if self._options.strategy == "tensor":
            return f"The ranks of a tensor split all use one engine, and these hosts would take {both}"
        if not surveyed.agree(engines):
            return f"The engines {both} do not find the same layers and vocabulary in this model"
        cuts = surveyed.facts(engines).structure.cuts
        most = max(len(surveyed.accepted[name].structure.cuts) for name in engines)
        asked = set(accumulate((self._options.split or ())[:-1]))
        if len(cuts) < min(most, len(self._ranks) - 1) or not asked <= set(cuts):
            return f"The engines {both} cannot share a pipeline of this model"
        return ""

    def _common(self) -> Order:
        """The engines that every rank may take, as a host with a GPU prefers them."""
        first = max(self._ranks, key=lambda rank: any(rank.engines[name].gpu for name in rank.candidates[:1]))
        return tuple(name for name in first.candidates if all(name in r.candidates for r in self._ranks))
