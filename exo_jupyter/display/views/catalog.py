"""The table of model cards."""

from collections.abc import Sequence

from exo_jupyter.display.markup.elements import (
    GOOD,
    View,
    alert,
    escape,
    framed,
    grid,
    joined,
    mark,
    muted,
    plain,
    remark,
    tooltip,
)
from exo_jupyter.display.views.placement import left_out_view
from exo_jupyter.protocol.cards import Fit, ModelCard
from exo_jupyter.protocol.plans import PlannedHostInfo
from exo_jupyter.protocol.units import counted, size

_HEADINGS = ("Name", "Fits", "Weights", "Downloaded", "Context", "Thinking", "Model")


def catalog_view(fits: Sequence[Fit], hosts: Sequence[PlannedHostInfo], problems: Sequence[str]) -> View:
    return framed(
        [
            _heading(fits, [host for host in hosts if not host.left_out]),
            grid([_row(fit) for fit in fits], _HEADINGS),
            left_out_view(hosts),
            *map(alert, problems),
            remark("Estimated with the shortest context; `plan` says more. Any model loads without a card."),
        ]
    )


def card_view(fit: Fit) -> View:
    source = f"Figures from {fit.card.source}" if fit.card.source else ""
    return framed([grid([_row(fit)], _HEADINGS), remark(_details(fit.card)), remark(source)])


def _heading(fits: Sequence[Fit], hosts: Sequence[PlannedHostInfo]) -> View:
    title = f"{sum(bool(fit.fits) for fit in fits)} of {counted(len(fits), 'model')} would fit"
    where = hosts[0].host if len(hosts) == 1 else counted(len(hosts), "host")
    memory = f"{size(sum(host.usable_memory for host in hosts))} usable on {where}"
    return View(f"<div><b>{title}</b> {muted(f'· {memory}')}</div>", joined(title, memory))


def _row(fit: Fit) -> list[View]:
    card = fit.card
    model = joined(card.id, "your card" if card.file else "")
    return [
        View(f"<span {tooltip(_details(card))}>{escape(card.name)}</span>", card.name),
        _verdict(fit),
        plain(size(card.bytes) if card.bytes else "–"),
        plain("yes", GOOD) if fit.downloaded else View(muted("–"), "–"),
        plain(f"{card.context:,}" if card.context else "–"),
        plain(_thinking(card)),
        View(muted(model), model),
    ]


def _verdict(fit: Fit) -> View:
    if fit.fits:
        where = f"on {fit.hosts[0] if len(fit.hosts) == 1 else counted(len(fit.hosts), 'host')}"
        hosts = tooltip(", ".join(fit.hosts))
        return View(f"{mark('✓', GOOD)}<span {hosts}>{escape(where)}</span>", f"yes, {where}")
    if fit.fits is None:
        return View(mark("?", "opacity:0.7") + muted("size unknown"), "size unknown")
    lack = f"{size(fit.shortfall)} short"
    return View(mark("✗", "opacity:0.5") + muted(lack), f"no, {lack}")


def _thinking(card: ModelCard) -> str:
    if "thinking_toggle" in card.capabilities:
        return "optional"
    return "always" if "thinking" in card.capabilities else "–"


def _details(card: ModelCard) -> str:
    return joined(
        card.family or "",
        f"quantization {card.quantization}" if card.quantization else "",
        counted(card.layers, "layer") if card.layers else "",
        f"hidden size {card.hidden_size:,}" if card.hidden_size else "",
        counted(card.kv_heads, "KV head") if card.kv_heads else "",
        *(f"{name} {value:g}" for name, value in card.sampling.items()),
    )
