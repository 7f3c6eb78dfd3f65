"""Plans a draft model, which rank 0 holds whole beside its own shard."""

from typing import NamedTuple

from exo_jupyter.planning.slots import RankSlot, choose_engine
from exo_jupyter.protocol.errors import LoadError, unusable_draft
from exo_jupyter.protocol.model_spec import DRAFT_BITS, DRAFT_CHUNK, ModelFacts, cache_bytes
from exo_jupyter.protocol.plans import PlannedDraft

_LONGEST_CONTEXT = 1024  # of a longer text, a draft reads only the end
_SHORTEST_CONTEXT = 4  # timing it takes a text and two guesses
_CACHES = 2  # replies that it guesses for at a time. With more, a step has too little to gain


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
    facts: ModelFacts

    def plan(self, slot: RankSlot, context: int) -> PlannedDraft:
        """If `slot` is rank 0's, and the model has this `context`."""
        source, facts = self
        engine = slot.engine if slot.engine in facts.engines else choose_engine("auto", slot.machine, facts)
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
            declined=facts.declined.get(slot.engine, ""),
            bits=DRAFT_BITS if facts.quantisable else None,
            context=context,
            caches=_CACHES,
            weight_bytes=int(weights * RankSlot(slot.machine, engine, slot.threads).weight_scale(facts)),
            cache_bytes=_CACHES * cache_bytes(costs, context, DRAFT_CHUNK),
            work_bytes=facts.work_bytes * min(context, DRAFT_CHUNK),
        )
