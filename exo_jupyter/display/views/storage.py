"""The models on each host's disk, and what a removal has freed."""

from collections.abc import Sequence

from exo_jupyter.client.storage import StoredModel
from exo_jupyter.display.markup.elements import (
    GOOD,
    View,
    alert,
    escape,
    framed,
    grid,
    joined,
    muted,
    plain,
    remark,
    tooltip,
)
from exo_jupyter.protocol.storage import StorageInfo
from exo_jupyter.protocol.units import counted, size

_KINDS = {"hub": "Hugging Face cache", "copy": "copy of a folder"}
_CONTENTS = {"whole": "whole", "partial": "partial", "other": "other format"}


def storage_view(models: Sequence[StoredModel], info: StorageInfo) -> View:
    parts = []
    for host, disk in info.hosts.items():
        if disk.free_disk is not None:
            own = [each for each in models if each.host == host]
            held = f"{counted(len(own), 'model')}, {size(sum(each.bytes for each in own))}"
            parts.append(_title(host, joined(held if own else "no models", f"{size(disk.free_disk)} free")))
            parts += [_table(own)] if own else []
    advice = "`storage remove NAME` frees one that is not in use. Other tools share the Hugging Face cache."
    return framed([*parts, *map(alert, info.problems), remark(advice if models else "")])


def stored_view(model: StoredModel) -> View:
    return framed([_title(model.host, model.path), _table([model])])


def removal_view(models: Sequence[StoredModel], info: StorageInfo) -> View:
    names = ", ".join(dict.fromkeys(each.name for each in models))
    rows = [[plain(each.host), plain(size(each.bytes)), _faint(each.path)] for each in models]
    emptied = [host for host, disk in info.hosts.items() if not (disk.models or disk.problem)]
    return framed(
        [
            _title(f"Removed {names}", f"{size(sum(each.bytes for each in models))} freed"),
            grid(rows, ("Host", "Freed", "From")),
            *(remark(f"It was then gone from {host} too, as when hosts share a disk.") for host in emptied),
            *map(alert, info.problems),
        ]
    )


def _title(name: str, details: str) -> View:
    html = f'<div style="margin-top:8px"><b>{escape(name)}</b> {muted(f"· {details}")}</div>'
    return View(html, joined(name, details))


def _table(models: Sequence[StoredModel]) -> View:
    rows = [
        [
            View(f"<span {tooltip(each.path)}>{escape(each.name)}</span>", each.name),
            plain(size(each.bytes)),
            plain("yes", GOOD) if each.in_use else _faint("no"),
            plain(_CONTENTS[each.contents]),
            _faint(_KINDS[each.kind]),
        ]
        for each in models
    ]
    return grid(rows, ("Name", "Size", "In use", "Files", "Where"))


def _faint(text: str) -> View:
    return View(muted(text), text)
