"""Reads what a docstring in Google's, NumPy's or Sphinx's style says of a function and its arguments."""

import contextlib
import inspect
import re

from docstring_parser import ParseError, google, numpydoc, rest

_ARGUMENTS = re.compile(r"(?:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)|Attributes):")
_OTHERS = r"(?:Returns?|Yields?|Raises|Except(?:ions)?|Examples?|Notes?|See Also|References|Warns|Warnings):"
# Google's sections and Sphinx's fields are parsed one by one, so that a malformed one spoils no other.
_SECTION = re.compile(rf"^(?=(?:{_ARGUMENTS.pattern}|{_OTHERS})[ \t]*$|:\w+[^:\n]*:\s)", re.MULTILINE)
_SPHINX_TYPE = re.compile(r"^(:\w+) [^:\n]* (?=\w+:)")  # the library refuses one that has a space


def read(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the description of each argument."""
    head, *sections = _SECTION.split(inspect.cleandoc(docstring))
    opening = numpydoc.parse(f"\n{head}")  # the library would dedent what follows a first line
    params = opening.params
    for section in sections:
        with contextlib.suppress(ParseError, IndexError):
            if title := _ARGUMENTS.match(section):
                params += google.parse(f"\nArgs:{section[title.end() :]}").params
            elif section.startswith(":"):
                params += rest.parse(_SPHINX_TYPE.sub(r"\1 ", section)).params
    return (opening.description or "").strip(), {
        name.strip(): " ".join((param.description or "").split())
        for param in params
        for name in param.arg_name.split(",")
    }
