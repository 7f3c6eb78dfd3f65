"""The view of a plan: which rank would hold which layers, and what that takes of each host's memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    TRACK,
    View,
    alert,
    escape,
    folded,
    framed,
    grid,
    heading,
    joined,
    muted,
    plain,
    remark,
    tooltip,
)
from exo_jupyter.display.views.placement import (
    adapter_facts,
    draft_fact,
    held_span,
    left_out_view,
    rank_colour,
    strip,
    transport_fact,
    unit,
)
from exo_jupyter.protocol.plans import PlanInfo
from exo_jupyter.protocol.status import held
from exo_jupyter.protocol.units import counted, size

_PARTS = ("weights", "cache", "working space", "too much", "free")
_FILLS = (*(f"background-color:{colour}" for colour in ("#5c6bc0", "#26c6da", "#9e9e9e", "#e53935")), TRACK)
_CHARACTERS = "█▓▒!░"
_BAR_PIXELS, _BAR_CHARACTERS = 140, 16
_CHART_WIDTH, _CHART_HEIGHT, _WIDEST_COLUMN = 640, 72, 32
_MOST_ROWS = 12  # beyond which an overview stands in for the table
_STRIP_PIXELS, _OVERVIEW_PIXELS = 180, 640


@dataclass(frozen=True)
class MemoryUse:
    """What a plan takes of one host's memory, in bytes."""

    host: str
    weights: int
    cache: int
    planned: int
    usable: int

    @property
    def shortfall(self) -> int:
        return max(0, self.planned - self.usable)

    @property
    def extent(self) -> int:
        return max(self.planned, self.usable, 1)

    @property
    def words(self) -> str:
        return f"{size(self.planned)} of {size(self.usable)}"

    def lengths(self, scale: float) -> list[int]:
        """The length of each of `_PARTS` in a bar. What lies beyond the usable memory never rounds away."""
        ends = [min(end, self.usable) for end in (self.weights, self.weights + self.cache, self.planned)]
        whole = max(1, round(self.extent * scale))
        edges = [min(round(end * scale), whole - bool(self.shortfall)) for end in ends]
        edges += [whole if self.shortfall else edges[-1], whole]
        return [stop - start for start, stop in zip([0, *edges], edges, strict=False)]


def uses(info: PlanInfo) -> dict[str, MemoryUse]:
    """The memory of each host that holds layers, in the order of their ranks."""
    usable = {host.host: host.usable_memory for host in info.hosts}
    found = {}
    for host in dict.fromkeys(rank.host for rank in info.ranks):
        ranks = [rank for rank in info.ranks if rank.host == host]
        weights = sum(rank.weight_bytes for rank in ranks)
        cache = sum(rank.cache_bytes for rank in ranks)
        cache += info.draft.cache_bytes if info.draft and host == info.ranks[0].host else 0
        found[host] = MemoryUse(host, weights, cache, sum(rank.memory for rank in ranks), usable[host])
    return found


def memory_bar(use: MemoryUse) -> View:
    pixels = zip(use.lengths(_BAR_PIXELS / use.extent), _FILLS, strict=True)
    inside = "".join(f'<div style="width:{length}px;{fill}"></div>' for length, fill in pixels if length)
    characters = zip(use.lengths(_BAR_CHARACTERS / use.extent), _CHARACTERS, strict=True)
    return View(
        f'<div {_details(use)} style="display:flex;height:10px">{inside}</div>',
        "".join(character * length for length, character in characters),
    )


def memory_chart(hosts: Sequence[MemoryUse]) -> str:
    """An upright bar for each host, all to one scale."""
    scale = _CHART_HEIGHT / max(use.extent for use in hosts)
    width = max(1, min(_WIDEST_COLUMN, _CHART_WIDTH // len(hosts) - 1))

    def column(use: MemoryUse) -> str:
        lengths = use.lengths(scale)
        parts = [(_CHART_HEIGHT - sum(lengths), ""), *reversed(list(zip(lengths, _FILLS, strict=True)))]
        inside = "".join(f'<div style="height:{length}px;{fill}"></div>' for length, fill in parts if length)
        return f'<div {_details(use)} style="width:{width}px;margin-right:1px">{inside}</div>'

    return f'<div style="display:flex;margin-top:6px">{"".join(map(column, hosts))}</div>'


def legend(hosts: Sequence[MemoryUse]) -> View:
    """The key to the bars' colours, with the sums over all hosts."""
    sums = map(sum, zip(*map(_amounts, hosts), strict=True))
    html, text = [], []
    for name, fill, character, amount in zip(_PARTS, _FILLS, _CHARACTERS, sums, strict=True):
        if amount:
            words = f"{size(amount)} {name}"
            swatch = f'<span style="display:inline-block;width:9px;height:9px;{fill}"></span>'
            html.append(f'<span style="margin-right:12px;white-space:nowrap">{swatch} {muted(words)}</span>')
            text.append(f"{character} {words}")
    return View(f'<div style="margin-top:6px;font-size:12px">{" ".join(html)}</div>', "  " + "  ".join(text))


def _amounts(use: MemoryUse) -> tuple[int, ...]:
    rest = use.planned - use.weights - use.cache
    return use.weights, use.cache, rest, use.shortfall, max(0, use.usable - use.planned)


def _details(use: MemoryUse) -> str:
    parts = (f"{size(amount)} {name}" for name, amount in zip(_PARTS, _amounts(use), strict=True) if amount)
    return tooltip(joined(use.host, *parts))


def plan_view(name: str, info: PlanInfo) -> View:
    hosts = uses(info)
    ranks, key = _ranks(info, hosts), legend(list(hosts.values()))
    parts = [_heading(name, info), alert(info.problem, BAD)]
    if len(info.ranks) > _MOST_ROWS:
        overview = _overview(info, list(hosts.values()))
        parts += [overview, key, View(folded("Each rank", ranks.html), ranks.text)]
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
        draft_fact(info.draft.source if info.draft else None),
        *adapter_facts(info.adapters, info.base),
        f"context {info.context:,}",
        f"about {speed:,.{0 if speed >= 10 else 1 if speed >= 0.1 else 3}f} tokens/s" if speed else "",
        f"revision {info.revision[:8]}" if info.revision else "",
    )
    return heading(name, *(("does not fit", BAD) if info.problem else ("fits", GOOD)), details)


def _ranks(info: PlanInfo, hosts: dict[str, MemoryUse]) -> View:
    """The table of ranks. A host's memory is on the line of its first rank."""
    rows, unshown = [], dict(hosts)
    for rank in info.ranks:
        engine = joined(rank.engine, rank.gpu or counted(rank.threads, "thread"))
        memory = [plain(""), plain("")]
        if use := unshown.pop(rank.host, None):
            memory = [memory_bar(use), plain(use.words, BAD if use.shortfall else "")]
        layers = [plain(held_span(rank)), strip(rank, info.ranks, _STRIP_PIXELS)]
        rows.append([plain(str(rank.rank)), *layers, plain(rank.host), plain(engine), *memory])
    return grid(rows, ("Rank", unit(info.ranks), "", "Host", "Engine", "Host's memory", ""))


def _overview(info: PlanInfo, hosts: list[MemoryUse]) -> View:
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
