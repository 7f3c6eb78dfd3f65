"""The notebook's variables in `%%exo`. Names are looked up, and nothing is evaluated."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from exo_jupyter.client.tools.unabridged import unabridged
from exo_jupyter.commands.flags import UsageError, suggest
from exo_jupyter.protocol.errors import RequestError

# Shorter marks all mean something already: {{x}} in Jinja, ${x} in shells, @{x} in LaTeX, #{x} in Ruby.
_PLACE = re.compile(r"(%?)(%exo\{([^{}\n]*)(\}?))")


def is_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word)


def look_up(name: str, namespace: Mapping[str, Any], where: str) -> Any:
    if not is_name(name):
        raise UsageError(f"{where} takes only the name of a variable, not {name!r}. Assign it to one first.")
    if name not in namespace:
        known = [each for each in namespace if not each.startswith("_")]
        remedy = suggest(name, known) or " Run the cell that defines it."
        raise UsageError(f"{where}: there is no variable {name!r}.{remedy}")
    return namespace[name]


def check_places(text: str, namespace: Mapping[str, Any]) -> None:
    """Refuses a mistake in the cell, which needs no model."""
    for place in _PLACE.finditer(text):
        _value_at(place, namespace)


def inserted(text: str, namespace: Mapping[str, Any], context: int) -> str:
    """`text` with each `%exo{name}` replaced by the variable's whole text, and `%%exo{` by `%exo{`.

    An array's entry takes at least a token, so one with more than `context` of them is refused.
    """

    def whole(place: re.Match[str]) -> str:
        try:
            return unabridged(_value_at(place, namespace), context)
        except RequestError as error:
            raise UsageError(
                f"{place[0][:100]} cannot be inserted whole: {error}. Assign a part or a summary of it to a "
                "variable, as text, and insert that."
            ) from None

    return _PLACE.sub(whole, text)


def _value_at(place: re.Match[str], namespace: Mapping[str, Any]) -> Any:
    doubled, literal, name, closer = place.groups()
    if doubled:
        return literal
    if not closer:
        raise UsageError(f"{literal[:40]} has no closing brace. Add it, or write %%exo{{ for the text.")
    return look_up(name.strip(), namespace, literal[:100])
