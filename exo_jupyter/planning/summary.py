"""Describes a plan as users see it, with the reason why each unused host was left out."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from exo_jupyter.planning.costs import smallest_rank
from exo_jupyter.planning.planner import LoadPlan
from exo_jupyter.planning.slots import HostOffer
from exo_jupyter.planning.tensor_parallel import GPU_WAIT_SECONDS
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.model_spec import ModelFacts
from exo_jupyter.protocol.plans import PlanInfo, PlannedHostInfo
from exo_jupyter.protocol.units import size


def summarise(
    manifest: Manifest,
    facts: ModelFacts,
    plan: LoadPlan,
    machines: Sequence[HostOffer],
    absent: Mapping[str, str],
    notes: Sequence[str],
) -> PlanInfo:
    hosts = []
    for machine in machines:
        planned = sum(rank.memory for rank in plan.ranks if rank.host == machine.host)
        reason = "" if planned else _why_unused(machine, facts, plan)
        hosts.append(
            PlannedHostInfo(
                host=machine.host,
                total_memory=machine.total_memory,
                usable_memory=machine.usable_memory,
                planned_memory=planned,
                left_out=reason,
            )
        )
    hosts += [PlannedHostInfo(host=host, left_out=reason) for host, reason in absent.items()]
    return PlanInfo(
        model_type=facts.description.model_type,
        n_layers=facts.structure.n_layers,
        ranks=plan.ranks,
        hosts=tuple(hosts),
        context=plan.limits.context,
        tokens_per_second=plan.tokens_per_second,
        problem=plan.problem,
        engine_note=" ".join(filter(None, [*notes, *_gpu_notes(plan), *_draft_notes(plan)])),
        warning=facts.description.warning,
        source=manifest.source,
        revision=manifest.revision,
        draft=plan.draft,
    )


def _gpu_notes(plan: LoadPlan) -> list[str]:
    ranks = Counter(rank.host for rank in plan.ranks if rank.gpu)
    notes = []
    if crowded := [host for host, count in ranks.items() if count > 1]:
        notes.append(
            f"The ranks on {', '.join(crowded)} share one GPU and its memory bus, so they gain nothing: "
            "one rank there is faster."
        )
    if ranks and plan.ranks[0].portion:
        notes.append(
            "A tensor split waits for the GPU twice in every layer. Plans allow "
            f"{GPU_WAIT_SECONDS * 1e3:g} ms for each wait, which is an estimate and was not measured."
        )
    return notes


def _draft_notes(plan: LoadPlan) -> Iterator[str]:
    if not (draft := plan.draft):
        return
    model = sum(rank.weight_bytes for rank in plan.ranks) - draft.weight_bytes  # rank 0's include the draft's
    if draft.weight_bytes >= model:
        yield (
            f"The draft ({size(draft.weight_bytes)}) is no smaller than the model ({size(model)}), so it is "
            "unlikely to save time. Choose one of about a tenth of the size, or leave out draft."
        )
    if draft.declined:
        first = plan.ranks[0].engine
        yield f"The draft runs on the {draft.engine} engine, since {first} declined it: {draft.declined}"


def _why_unused(machine: HostOffer, facts: ModelFacts, plan: LoadPlan) -> str:
    split = facts.engines[plan.ranks[0].engine].tensor_split
    if split and len(plan.ranks) + 1 not in split.counts:
        return f"the model has no tensor split over {len(plan.ranks) + 1} ranks"
    if plan.problem and not split and len(plan.ranks) == len(facts.structure.cuts) + 1:
        return "the model cannot be cut any further"
    if machine.usable_memory < smallest_rank(facts):
        return "it has no room for a layer"
    return "the model is faster without it, or all its ranks are placed. Ask for more ranks to use it"
