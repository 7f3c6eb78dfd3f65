"""What the engines' surveys have found, and what follows for a pipeline of several engines."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from exo_jupyter.protocol.model_spec import ModelFacts, Structure
from exo_jupyter.protocol.wire import Message

Order = tuple[str, ...]  # engines, which are asked in turn until one accepts


class Surveyed(Message, frozen=True):
    """The answers of the engines that have been asked. Each takes seconds, so the others are left out."""

    accepted: dict[str, ModelFacts] = {}  # as each of them sees the model
    declined: dict[str, str] = {}  # why: a clause, or else sentences. Empty if it is not worth saying

    def __or__(self, other: "Surveyed") -> "Surveyed":
        return Surveyed(self.accepted | other.accepted, self.declined | other.declined)

    def unsettled(self, orders: Iterable[Order]) -> list[Order]:
        """What is still to be asked of each order."""
        rests = (tuple(name for name in order if name not in self.declined) for order in orders)
        return [rest for rest in dict.fromkeys(rests) if rest and rest[0] not in self.accepted]

    def agree(self, engines: Iterable[str]) -> bool:
        structures = [self.accepted[name].structure for name in engines]
        return len({(each.n_layers, each.vocab_size) for each in structures}) == 1

    def facts(self, engines: Sequence[str]) -> ModelFacts:
        """For a plan whose ranks use these engines, which `agree`."""
        own = {name: self.accepted[name] for name in engines}
        first = own[engines[0]]
        return replace(
            first,
            structure=_mixed({name: each.structure for name, each in own.items()}),
            engines={name: each.engines[name] for name, each in own.items()},
            declined=self.declined,
        )


def _mixed(structures: dict[str, Structure]) -> Structure:
    """Whichever ranks a plan uses, any two engines may meet at any of its cuts."""
    first, *others = structures.values()
    if not others:
        return first
    cuts = tuple(cut for cut in first.plain_cuts if all(cut in each.plain_cuts for each in others))
    name, strictest = min(structures.items(), key=lambda item: len(item[1].plain_cuts))
    reason = strictest.cuts_reason
    if strictest.plain_cuts != strictest.cuts or not reason:
        reason = f"{name} passes on more than the residual stream, which only a rank of the same engine reads"
    reason = f"it mixes the engines {' and '.join(structures)}, and {reason}"
    all_embed = any(each.all_embed for each in structures.values())
    return Structure(first.n_layers, first.vocab_size, cuts, reason, all_embed, cuts)
