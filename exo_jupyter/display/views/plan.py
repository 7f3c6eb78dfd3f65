"""The picture of a plan."""

from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    View,
    alert,
    escape,
    folded,
    framed,
    grid,
    heading,
    joined,
    plain,
    remark,
    tooltip,
)
from exo_jupyter.display.views.memory import Use, legend, memory_bar, memory_chart, uses
from exo_jupyter.display.views.placement import (
    held,
    held_span,
    left_out_view,
    rank_colour,
    strip,
    transport_fact,
    unit,
)
from exo_jupyter.protocol.plans import PlanInfo
from exo_jupyter.protocol.units import counted, size

_MOST_ROWS = 12  # beyond which an overview stands in for the table
_STRIP_PIXELS, _OVERVIEW_PIXELS = 180, 640


def plan_view(name: str, info: PlanInfo) -> View:
    hosts = uses(info)
    ranks, key = _ranks(info, hosts), legend(list(hosts.values()))
    parts = [_heading(name, info), alert(info.problem, BAD)]
    if len(info.ranks) > _MOST_ROWS:
        parts += [
            _overview(info, list(hosts.values())),
            key,
            View(folded("Each rank", ranks.html), ranks.text),
        ]
    else:
        parts += [ranks, key]
    remarks = map(remark, (info.engine_note, info.transport.note, info.warning))
    return framed([*parts, alert(info.transport.exposure), left_out_view(info.hosts), *remarks])


def _heading(name: str, info: PlanInfo) -> View:
    speed = 0 if info.problem else info.tokens_per_second
    details = joined(
        info.model_type,
        counted(info.n_layers, "layer"),
        "tensor split" if info.ranks[0].portion else "",
        transport_fact(len(info.ranks), info.transport.name, info.transport.exposure),
        f"context {info.context:,}",
        f"about {speed:,.{0 if speed >= 10 else 1 if speed >= 0.1 else 3}f} tokens/s" if speed else "",
        f"revision {info.revision[:8]}" if info.revision else "",
    )
    return heading(name, *(("does not fit", BAD) if info.problem else ("fits", GOOD)), details)


def _ranks(info: PlanInfo, hosts: dict[str, Use]) -> View:
    """A host's memory is on the line of its first rank."""
    rows, unshown = [], dict(hosts)
    for rank in info.ranks:
        engine = joined(rank.engine, counted(rank.threads, "thread") if rank.engine == "cpu" else "")
        memory = [plain(""), plain("")]
        if use := unshown.pop(rank.host, None):
            memory = [memory_bar(use), plain(use.words, BAD if use.shortfall else "")]
        layers = [plain(held_span(rank)), strip(rank, info.ranks, _STRIP_PIXELS)]
        rows.append([plain(str(rank.rank)), *layers, plain(rank.host), plain(engine), *memory])
    return grid(rows, ("Rank", unit(info.ranks), "", "Host", "Engine", "Host's memory", ""))


def _overview(info: PlanInfo, hosts: list[Use]) -> View:
    pitch, what = max(2, _OVERVIEW_PIXELS // held(info.ranks[-1]).stop), unit(info.ranks)
    blocks = "".join(
        f"<div {tooltip(joined(f'rank {rank.rank}', rank.host, f'{what.lower()} {held_span(rank)}'))} "
        f'style="width:{pitch * len(held(rank)) - 1}px;margin-right:1px;'
        f'background-color:{rank_colour(rank)}"></div>'
        for rank in info.ranks
    )
    layers = f"{what}, on {counted(len(info.ranks), 'rank')}"
    planned, usable = sum(use.planned for use in hosts), sum(use.usable for use in hosts)
    memory = f"Memory, on {counted(len(hosts), 'host')}: {size(planned)} of {size(usable)}"
    caption = '<div style="margin-top:8px;font-size:13px">{}</div>'.format
    return View(
        f'{caption(escape(layers))}<div style="display:flex;height:16px;margin-top:4px">{blocks}</div>'
        f"{caption(escape(memory))}{memory_chart(hosts)}",
        f"  {memory}",
    )
