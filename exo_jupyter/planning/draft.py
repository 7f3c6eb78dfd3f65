"""Plans a draft model, which rank 0 holds whole beside its own shard."""

from typing import NamedTuple

from exo_jupyter.planning.engine_choice import RankChoice
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.plugins.registry import declaration_of, declarations
from exo_jupyter.protocol.errors import LoadError, unusable_draft
from exo_jupyter.protocol.model_spec import DRAFT_BITS, DRAFT_CHUNK, ModelFacts, cache_bytes
from exo_jupyter.protocol.plans import PlannedDraft
from exo_jupyter.protocol.surveys import Surveyed

_LONGEST_CONTEXT = 1024  # of a longer text, a draft reads only the end
_SHORTEST_CONTEXT = 4  # timing it takes a text and two guesses
_CACHES = 2  # replies that it guesses for at a time. With more, a step has too little to gain


def draft_choice(slot: RankSlot) -> RankChoice:
    """A draft runs in rank 0's process: on its engine, or else on one that can share that."""
    unfit = {
        name: f"it runs a draft only for a model that it runs too, as with engine={name!r}"
        for name, declaration in declarations().items()
        if declaration.isolated and name != slot.engine
    }
    return RankChoice("auto", slot.machine.host, slot.machine.engines, unfit, first=slot.engine)


def require_rewinding(facts: ModelFacts, draft: ModelFacts) -> None:
    """Refuse a draft if either model could not take a wrong guess back."""
    for name, each in (("The model", facts), ("It", draft)):
        if any(cost.fixed for engine in each.engines.values() for layer in engine.caches for cost in layer):
            raise LoadError(
                f"{name} has recurrent layers, which cannot take a wrong guess back. Leave out draft."
            )


class Draft(NamedTuple):
    """A draft model that is yet to be placed."""

    source: str
    surveyed: Surveyed

    def plan(self, slot: RankSlot, context: int) -> PlannedDraft:
        """If `slot` is rank 0's, and the model has this `context`."""
        source, choice = self.source, draft_choice(slot)
        engine = choice.take(self.surveyed)
        facts = self.surveyed.accepted[engine]
        costs = [cost for layer in facts.engines[engine].caches for cost in layer]
        windows = (cost.window for cost in costs)  # a full one could not be rewound
        reach = min(filter(None, (_LONGEST_CONTEXT, facts.description.context, *windows)))
        if reach < _SHORTEST_CONTEXT:
            cause = LoadError(
                f"Its context or window is {reach}, too few tokens to guess from. Choose another."
            )
            raise unusable_draft(source, cause)
        context = min(context, reach)
        ends = facts.embedding.nbytes, facts.head.nbytes
        weights = sum(layer.nbytes for layer in facts.layers) + (
            max(ends) if facts.description.tied else sum(ends)
        )
        return PlannedDraft(
            source=source,
            n_layers=facts.structure.n_layers,
            vocab_size=facts.structure.vocab_size,
            engine=engine,
            declined=choice.why_not(slot.engine, self.surveyed),
            bits=DRAFT_BITS if facts.quantisable and declaration_of(engine).quantises else None,
            context=context,
            caches=_CACHES,
            weight_bytes=int(weights * RankSlot(slot.machine, engine, slot.threads).weight_scale(facts)),
            cache_bytes=_CACHES * cache_bytes(costs, context, DRAFT_CHUNK),
            work_bytes=facts.work_bytes * min(context, DRAFT_CHUNK),
        )
