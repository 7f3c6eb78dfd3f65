"""Reads what a docstring in Google's, NumPy's or Sphinx's style says of a function and its arguments."""

import contextlib
import inspect
import re
from textwrap import dedent, indent

from docstring_parser import ParseError, google, numpydoc, rest

_ARGUMENTS = re.compile(r"(?:(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)|Attributes):")
_OTHERS = r"(?:Returns?|Yields?|Raises|Except(?:ions)?|Examples?|Notes?|See Also|References|Warns|Warnings):"
_SECTION = re.compile(rf"^(?=(?:{_ARGUMENTS.pattern}|{_OTHERS})[ \t]*$|:\w+[^:\n]*:\s)", re.MULTILINE)
# The library wants an underline as long as its title, and refuses a type that has a space or a colon.
_UNDERLINE = re.compile(r"^([A-Z][\w ]*\w)[ \t]*\n-{3,}", re.MULTILINE)
_TYPE = re.compile(r"^(:\w+ )[^:\n]* (?=\w+:)|^(\w+)\s*\(.*?\)(?=\s*:)")


def read(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the description of each argument."""
    head, *sections = _SECTION.split(inspect.cleandoc(docstring))
    head = _UNDERLINE.sub(lambda title: f"{title[1]}\n{'-' * len(title[1])}", head)
    opening = numpydoc.parse(f"\n{head}")  # the library would dedent what follows a first line
    params = opening.params
    for section in sections:
        title = _ARGUMENTS.match(section)
        # One by one, so that a malformed entry spoils no other.
        for entry in _entries(section[title.end() :]) if title else [section]:
            with contextlib.suppress(ParseError, IndexError):
                if title:
                    params += google.parse("\nArgs:\n" + indent(_TYPE.sub(r"\2", entry), "  ")).params
                elif entry.startswith(":"):
                    params += rest.parse(_TYPE.sub(r"\1", entry)).params
    return (opening.description or "").strip(), {
        name.strip(): " ".join((param.description or "").split())
        for param in params
        for name in param.arg_name.split(",")
    }


def _entries(body: str) -> list[str]:
    block = re.split(r"\n(?=\S)", body)[0] if re.match(r"\s*\n[ \t]", body) else body  # prose may follow
    return re.split(r"\n(?=\S)", dedent(block))
