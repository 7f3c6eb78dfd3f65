"""What has changed between two states of the page. widgets/chat/state.ts applies it."""

from dataclasses import dataclass

from exo_jupyter.notebook.widgets.chat.entries import Json


@dataclass(frozen=True)
class PageState:
    entries: list[Json]
    status: Json


def delta(old: PageState, new: PageState) -> Json:
    """The first `keep` entries stay, the last of them gets `append` and `set`, and `add` follows."""
    pairs = list(zip(old.entries, new.entries, strict=False))
    keep = next((index for index, (was, now) in enumerate(pairs) if was != now), len(pairs))
    appended: Json = {}
    replaced: Json = {}
    if keep < len(pairs):
        was, now = pairs[keep]
        for name, value in _changed(was, now).items():
            if isinstance(value, str | list) and was[name] and value[: len(was[name])] == was[name]:
                appended[name] = value[len(was[name]) :]
            else:
                replaced[name] = value
        keep += 1
    status = _changed(old.status, new.status)
    return {"keep": keep, "append": appended, "set": replaced, "add": new.entries[keep:], "status": status}


def _changed(was: Json, now: Json) -> Json:
    return {name: value for name, value in now.items() if was[name] != value}
