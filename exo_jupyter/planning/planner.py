"""Makes a plan from a model's facts and the slots on offer: placement, context, budgets and estimates."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from exo_jupyter.planning.costs import Costs, PlacedShard
from exo_jupyter.planning.draft import Draft
from exo_jupyter.planning.placement import check_ranks, follow, place
from exo_jupyter.planning.slots import RankSlot
from exo_jupyter.planning.tensor_parallel import TensorCosts, check_count
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.load_options import BITS, LoadOptions
from exo_jupyter.protocol.messages.rank import Limits
from exo_jupyter.protocol.model_spec import CACHE_BLOCK, CacheBudget, ModelFacts
from exo_jupyter.protocol.plans import PlannedDraft, PlannedRankInfo
from exo_jupyter.protocol.units import size

_CONTEXT_IF_UNSTATED = 32_768
CONTEXT_WORTH_A_HOST = 8_192  # unless asked for, a longer one gets only half of what is left over


@dataclass(frozen=True)
class LoadPlan:
    """Where a model's shards go, and what it may then hold and is expected to reach."""

    ranks: tuple[PlannedRankInfo, ...]
    limits: Limits
    spare: dict[str, int]  # the memory that it leaves on each of its hosts
    tokens_per_second: float
    problem: str  # empty if it fits
    draft: PlannedDraft | None

    def rooms(self, shares: Mapping[str, int]) -> tuple[int, ...]:
        """Each rank's room for caches, if the model may use this much of each host's spare memory."""
        ranks = Counter(rank.host for rank in self.ranks)
        return tuple(rank.cache_bytes + shares.get(rank.host, 0) // ranks[rank.host] for rank in self.ranks)


def make_plan(
    facts: ModelFacts, slots: Sequence[RankSlot], options: LoadOptions, draft: Draft | None = None
) -> LoadPlan:
    """Plan a load. A lack of memory is the plan's `problem`; what no memory would mend raises LoadError."""
    if options.strategy == "tensor":
        check_count(facts, slots, options.ranks)
    else:
        check_ranks(facts, options.ranks or 1)
    longest = _longest_context(facts, options.context)
    wanted = options.context or min(longest, CONTEXT_WORTH_A_HOST)
    planner = _Planner(facts, slots, options, draft)
    shards = planner.place(wanted)
    if planner.shortfalls(shards, wanted):
        shorter = planner.longest_placeable(wanted)
        if options.context or not shorter:
            context = options.context or min(wanted, CACHE_BLOCK)
            shards = planner.place(context)
            return planner.describe(shards, context, planner.explain(shards, context, shorter))
        shards, wanted = planner.place(shorter), shorter
    kept = {host: spare // 2 for host, spare in planner.costs.spare(shards, wanted).items()}

    def leaves_half(context: int) -> bool:
        return all(spare >= kept[host] for host, spare in planner.costs.spare(shards, context).items())

    return planner.describe(shards, _longest(longest, leaves_half), "")


def _longest_context(facts: ModelFacts, asked: int | None) -> int:
    longest, reason = facts.description.context, facts.description.context_reason
    if asked and longest and asked > longest:
        raise LoadError(
            f"context={asked:,} is more than the {longest:,} positions that this model was built "
            f"for. Ask for fewer, or leave it out. {reason}".rstrip()
        )
    return asked or longest or _CONTEXT_IF_UNSTATED


def _longest(limit: int, fits: Callable[[int], bool]) -> int:
    """The longest context up to `limit` that fits, in whole blocks; 0 if none does."""
    blocks = range(1, -(-limit // CACHE_BLOCK) + 1)
    fitting = bisect_left(blocks, True, key=lambda count: not fits(min(count * CACHE_BLOCK, limit)))
    return min(fitting * CACHE_BLOCK, limit)


class _Planner:
    def __init__(
        self,
        facts: ModelFacts,
        slots: Sequence[RankSlot],
        options: LoadOptions,
        draft: Draft | None,
        scale: float = 1.0,
    ) -> None:
        self._facts, self._slots, self._options, self._draft = facts, slots, options, draft
        kind = TensorCosts if options.strategy == "tensor" else Costs
        self.costs = kind(facts, all(slot.gpu for slot in slots), scale, draft)

    def place(self, context: int) -> list[PlacedShard]:
        if self._options.split:
            return follow(self._facts, self._slots, self._options.split)
        return self._place(self._options.ranks, context)

    def _place(self, ranks: int | None, context: int) -> list[PlacedShard]:
        if isinstance(self.costs, TensorCosts):
            return self.costs.place(self._slots, ranks, context)
        return place(self.costs, self._slots, ranks, context)

    def longest_placeable(self, limit: int) -> int:
        return _longest(limit, self.fits)

    def fits(self, context: int) -> bool:
        return not self.shortfalls(self.place(context), context)

    def shortfalls(self, shards: Sequence[PlacedShard], context: int) -> dict[str, int]:
        return {host: -spare for host, spare in self.costs.spare(shards, context).items() if spare < 0}

    def describe(self, shards: Sequence[PlacedShard], context: int, problem: str) -> LoadPlan:
        costs, spare = self.costs, self.costs.spare(shards, context)
        ranks, budgets = [], []
        draft = self._draft.plan(shards[0].slot, context) if self._draft else None
        for rank, shard in enumerate(shards):
            (slot, span, portion), (weights, cache, memory, caches) = shard, costs.footprint(shard, context)
            start, stop = (int(costs.edges[edge]) for edge in span)
            host = slot.machine.host
            ranks.append(
                PlannedRankInfo(
                    rank=rank,
                    host=host,
                    start=start,
                    stop=stop,
                    engine=slot.engine,
                    threads=slot.threads,
                    weight_bytes=weights + (draft.weight_bytes if draft and not rank else 0),
                    cache_bytes=cache,
                    memory=memory,
                    portion=portion,
                    gpu=slot.gpu,
                )
            )
            layers = tuple(layer for layer, each in enumerate(caches, start) for _ in each)
            last = shards[-1].portion
            heads = (*portion.heads, last.heads[1]) if portion and last else None
            budgets.append(CacheBudget(cache, tuple(chain.from_iterable(caches)), layers, heads))
        vocab_size, seconds = self._facts.structure.vocab_size, costs.latency(shards)
        return LoadPlan(
            tuple(ranks),
            Limits(
                context=context,
                positions=max(context, _longest_context(self._facts, None)),
                vocab_size=vocab_size,
                chunk=costs.chunk,
                budgets=tuple(budgets),
                strategy=self._options.strategy,
            ),
            spare,
            1 / seconds if seconds else 0.0,
            problem,
            draft,
        )

    def explain(self, shards: Sequence[PlacedShard], context: int, shorter: int) -> str:
        usable = {shard.slot.machine.host: shard.slot.machine.usable_memory for shard in shards}
        short = Counter(self.shortfalls(shards, context))
        worst = [
            f"{host} needs {size(usable[host] + lack)} and has {size(usable[host])} usable"
            for host, lack in short.most_common(3)
        ]
        others = f"; {len(short) - 3} more hosts are short too" if len(short) > 3 else ""
        when = "with a context of" if self._options.context else "even with a context of only"
        remedies = [f"context={shorter}"] if shorter else []
        choices = (8, 4, 3) if self._facts.quantisable else (8, 6, 4, 3)
        if bits := next((bits for bits in choices if self._fits_at(bits, context)), None):
            at_load = self._facts.quantisable and bits in BITS
            remedies.append(f"bits={bits}" if at_load else f"a checkpoint quantised to {bits} bits")
        if self._options.ranks and self._fits_if_free(context):
            remedies.append("leaving ranks and split to the plan")
        if self._draft and _Planner(self._facts, self._slots, self._options, None).fits(context):
            remedies.append("leaving out draft")
        remedy = (
            f"What would fit: {', or '.join(remedies)}." if remedies else "Free some memory, or add a host."
        )
        return (
            f"The model is {size(short.total())} short of memory {when} {context:,}: "
            f"{'; '.join(worst)}{others}. {remedy}"
        )

    def _fits_at(self, bits: int, context: int) -> bool:
        if (scale := (bits + 0.5) / self._facts.bits) >= 1:  # each group has a scale and a bias too
            return False
        return _Planner(self._facts, self._slots, self._options, self._draft, scale).fits(context)

    def _fits_if_free(self, context: int) -> bool:
        if not all(slot.speed for slot in self._slots):
            return False
        return not self.shortfalls(self._place(None, context), context)
