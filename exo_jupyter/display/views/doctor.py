"""What `doctor` found."""

from collections import Counter
from collections.abc import Sequence

from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    WARNING,
    View,
    escape,
    folded,
    framed,
    heading,
    joined,
    mark,
    prose,
    table,
    text_table,
)
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.units import counted

_MARKS = {"ok": ("✓", GOOD), "warning": ("!", WARNING), "failed": ("×", BAD)}
_MOST_CHECKS = 40  # beyond which those that passed are folded away


def diagnosis_view(checks: Sequence[Check]) -> View:
    counts = Counter(check.outcome for check in checks)
    details = joined(
        f"{counts['failed']:,} failed" if counts["failed"] else "",
        counted(counts["warning"], "warning") if counts["warning"] else "",
        f"{counts['ok']:,} passed",
    )
    verdict = ("not ready", BAD) if counts["failed"] else ("ready", WARNING if counts["warning"] else GOOD)
    title = heading("Hosts", *verdict, details)
    if len(checks) <= _MOST_CHECKS:
        return framed([title, _checks(checks)])
    passed = _checks([check for check in checks if check.outcome == "ok"])
    troubles = _checks([check for check in checks if check.outcome != "ok"])
    return framed([title, troubles, View(folded("The checks that passed", passed.html), passed.text)])


def _checks(checks: Sequence[Check]) -> View:
    subjects: dict[str, list[Check]] = {}
    for check in checks:
        subjects.setdefault(check.subject, []).append(check)
    html_rows: list[list[str]] = []
    text_rows = []
    for subject, group in subjects.items():
        if html_rows:
            html_rows.append(["", "", ""])  # a gap
        for index, check in enumerate(group):
            sign, style = _MARKS[check.outcome]
            label = "" if index else subject
            detail = (
                f'<span style="opacity:{0.7 if check.outcome == "ok" else 1}">{prose(check.detail)}</span>'
            )
            fix = f"<div><b>Fix:</b> {prose(check.fix)}</div>" if check.fix else ""
            words = f'<div style="white-space:pre-wrap">{detail}{fix}</div>'
            html_rows.append([f"<b>{escape(label)}</b>", mark(sign, style) + escape(check.name), words])
            first, *more = (check.detail + (check.fix and f"\nFix: {check.fix}")).split("\n")
            text_rows += [[label, f"{sign} {check.name}", first], *(["", "", line] for line in more)]
    return View(table(html_rows, align="top"), "\n".join(text_table(text_rows)))
