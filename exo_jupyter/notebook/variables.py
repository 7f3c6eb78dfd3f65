"""The notebook's variables in `%%exo`. Names are looked up, and nothing is evaluated."""

import keyword
import re
from collections.abc import Mapping
from typing import Any

from exo_jupyter.client.flags import UsageError, suggest
from exo_jupyter.client.unabridged import unabridged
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


def inserted(text: str, namespace: Mapping[str, Any], context: int) -> str:
    """`%exo{name}` becomes the variable's whole text, and `%%exo{` becomes `%exo{`.

    An array's entry takes at least a token, so one with more than `context` of them is refused.
    """

    def value(place: re.Match[str]) -> str:
        doubled, literal, name, closer = place.groups()
        if doubled:
            return literal
        if not closer:
            raise UsageError(f"{literal[:40]} has no closing brace. Add it, or write %%exo{{ for the text.")
        try:
            return unabridged(look_up(name.strip(), namespace, literal[:100]), context)
        except RequestError as error:
            raise UsageError(
                f"{literal[:100]} cannot be inserted whole: {error}. Assign a part or a summary of it to a "
                "variable, as text, and insert that."
            ) from None

    return _PLACE.sub(value, text)
