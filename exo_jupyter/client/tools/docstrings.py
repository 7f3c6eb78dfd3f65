"""What a docstring in Google's, NumPy's or Sphinx's style says of a function and its arguments."""

import inspect
import re
import textwrap

_ARGUMENTS = r"(?:Keyword |Other )?(?:Args|Arguments|Parameters|Params)"
_OTHERS = r"Returns?|Yields?|Raises|Examples?|Notes?|See Also|References|Warns|Warnings"
_SECTION = re.compile(
    rf"^(?:(?P<arguments>{_ARGUMENTS})|{_OTHERS})(?::[ \t]*$|[ \t]*\n-{{3,}}[ \t]*$)|^(?=:\w+[^:\n]*:\s)",
    re.MULTILINE,
)
_ENTRY = re.compile(r"^(?=\S)", re.MULTILINE)
_GOOGLE = re.compile(r"(\w+)\s*(?:\(.*?\))?\s*:(.*)", re.DOTALL)
_NUMPY = re.compile(r"(\w+(?:, *\w+)*)[^\n]*(.*)", re.DOTALL)
_SPHINX = re.compile(r":(?:param|parameter|arg|argument|key|keyword) (?:[^:\n]* )?(\w+):(.*)", re.DOTALL)


def read(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the description of each argument."""
    text = inspect.cleandoc(docstring)
    sections = list(_SECTION.finditer(text))
    starts = [*(section.start() for section in sections), len(text)]
    described: dict[str, str] = {}
    for section, end in zip(sections, starts[1:], strict=True):
        if section["arguments"] or not section[0]:
            pattern = _SPHINX if not section[0] else _NUMPY if "-" in section[0] else _GOOGLE
            described |= _entries(text[section.end() : end], pattern)
    return text[: starts[0]].strip(), described


def _entries(body: str, pattern: re.Pattern[str]) -> dict[str, str]:
    if pattern is _GOOGLE and re.match(r"\s*\n[ \t]", body):
        body = re.split(r"\n(?=\S)", body)[0]  # prose may follow the indented block
    entries = filter(None, map(pattern.match, _ENTRY.split(textwrap.dedent(body))))
    return {name.strip(): " ".join(entry[2].split()) for entry in entries for name in entry[1].split(",")}
