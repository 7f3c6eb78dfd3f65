"""Reads what a docstring in Google's, NumPy's or Sphinx's style says of a function and its arguments."""

import contextlib

from docstring_parser import Docstring, ParseError, google, numpydoc, rest

# The library's list lacks these, which would become a part of the description.
_GOOGLE_SECTIONS = [
    google.Section(f"{kind} {title}", "param", google.SectionType.MULTIPLE)
    for kind in ("Keyword", "Other")
    for title in ("Args", "Arguments", "Parameters", "Params")
] + [
    google.Section(title, "note", google.SectionType.SINGULAR)
    for title in ("Return", "Yield", "Note", "Notes", "See Also", "References", "Warns", "Warnings")
]
_PARSERS = (google.GoogleParser(google.DEFAULT_SECTIONS + _GOOGLE_SECTIONS).parse, numpydoc.parse, rest.parse)


def read(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the description of each argument."""
    readings: list[Docstring] = []
    for parse in _PARSERS:
        with contextlib.suppress(ParseError, IndexError):  # NumPy's parser takes any text
            readings.append(parse(docstring))
    best = max(readings, key=_understood)
    return (best.description or "").strip(), {
        name.strip(): " ".join((param.description or "").split())
        for param in best.params
        for name in param.arg_name.split(",")
    }


def _understood(reading: Docstring) -> tuple[int, int]:
    """Its arguments and its sections. Sphinx's parser takes a line that begins with :func:`name` for one."""
    return len(reading.params), sum(not (each.description or "").startswith("`") for each in reading.meta)
