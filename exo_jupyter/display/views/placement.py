"""Which rank holds which layers or heads, and which hosts hold none."""

from collections.abc import Sequence

from exo_jupyter.display.markup.elements import TRACK, View, folded, remark, stacked
from exo_jupyter.protocol.plans import PlannedHostInfo
from exo_jupyter.protocol.status import Placed, held
from exo_jupyter.protocol.units import counted

# Mid-tones, which stand out from light and dark backgrounds alike.
_RANK_COLOURS = ("#2196f3", "#f57c00", "#26a69a", "#ab47bc", "#ec407a", "#7cb342")
_STRIP_CHARACTERS = 16
_MOST_REASONS = 4


def rank_colour(rank: Placed) -> str:
    return _RANK_COLOURS[rank.rank % len(_RANK_COLOURS)]


def unit(ranks: Sequence[Placed]) -> str:
    """What is shared out among the ranks: layers, or heads in a tensor split."""
    return "Heads" if ranks and ranks[0].portion else "Layers"


def held_span(rank: Placed) -> str:
    ours = held(rank)
    return f"{ours.start}–{ours.stop - 1}" if len(ours) > 1 else str(ours.start)


def strip(rank: Placed, ranks: Sequence[Placed], pixels: int) -> View:
    """The whole model as a track, with a block for each layer or head that this rank holds."""
    ours, whole = held(rank), held(ranks[-1]).stop
    pitch = max(2, pixels // whole)
    layer = f'<div style="width:{pitch - 1}px;margin-right:1px;background-color:{rank_colour(rank)}"></div>'

    def track(layers: int) -> str:
        style = f"width:{layers * pitch - 1}px;margin:6px 1px 6px 0;{TRACK}"
        return f'<div style="{style}"></div>' if layers else ""

    inside = track(ours.start) + layer * len(ours) + track(whole - ours.stop)
    start = ours.start * _STRIP_CHARACTERS // whole
    stop = max(start + 1, ours.stop * _STRIP_CHARACTERS // whole)
    return View(
        f'<div style="display:flex;height:16px">{inside}</div>',
        ("░" * start + "█" * (stop - start)).ljust(_STRIP_CHARACTERS, "░"),
    )


def left_out_view(hosts: Sequence[PlannedHostInfo]) -> View:
    """The hosts that hold no layers, with a line for each reason."""
    names: dict[str, list[str]] = {}
    for host in hosts:
        if host.left_out:
            names.setdefault(host.left_out.removesuffix("."), []).append(host.host)
    lines = stacked(remark(_absence(group, reason)) for reason, group in names.items())
    if len(names) > _MOST_REASONS:
        summary = f"{counted(sum(map(len, names.values())), 'host')} left out"
        return View(folded(summary, lines.html), lines.text)
    return lines


def _absence(names: list[str], reason: str) -> str:
    *others, last = names
    if others:
        return f"{', '.join(others)} and {last} are left out, each because {reason}."
    return f"{last} is left out: {reason}."


def draft_fact(source: str | None) -> str:
    return f"draft {source.rpartition('/')[2]}" if source else ""


def adapter_facts(names: Sequence[str], base: str | None) -> list[str]:
    """With a `base`, the first name is that of the model's source."""
    others = names[bool(base) :]
    listed = ", ".join(others[:4]) + (f" and {len(others) - 4} more" if len(others) > 4 else "")
    return [f"adapter of {base}" if base else "", listed and f"adapter{'s' * (len(others) > 1)} {listed}"]


def transport_fact(ranks: int, name: str | None, exposure: str) -> str:
    """The transport, for a heading; empty for a single rank, which sends nothing."""
    return f"{name} transport{', open to the network' if exposure else ''}" if name and ranks > 1 else ""
