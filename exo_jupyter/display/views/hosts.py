"""Views of hosts: those that are saved, advertised or just set up, and what `doctor` found.

`program` is what the user typed first: `%exo` or `exo-jupyter`.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Sequence

from exo_jupyter.display.markup.elements import (
    BAD,
    GOOD,
    WARNING,
    View,
    alert,
    code,
    escape,
    folded,
    framed,
    grid,
    heading,
    joined,
    mark,
    plain,
    prose,
    remark,
    table,
    text_table,
)
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.hosts import LOCALHOST, Advertised, Host
from exo_jupyter.protocol.units import counted, size

_MARKS = {"ok": ("✓", GOOD), "warning": ("!", WARNING), "failed": ("×", BAD)}
_MOST_CHECKS = 40  # beyond which those that passed are folded away


def hosts_view(hosts: Sequence[Host], program: str) -> View:
    if not hosts:
        advice = f"Add one with `{program} hosts add HOST`. For suggestions: `{program} hosts discover`"
        return framed([alert("No host is saved, so models run on this machine.", ""), remark(advice)])
    rows = [
        [
            plain(host.address),
            plain(host.python or "–"),
            plain(shlex.join(host.ssh_options) or "–"),
            plain(size(host.memory) if host.memory else "what is free"),
            plain(str(host.slots)),
        ]
        for host in hosts
    ]
    also = "" if any(host.address == LOCALHOST for host in hosts) else "this machine and "
    advice = f"Without --hosts, a load chooses among {also}these. `{program} doctor` checks them."
    return framed([grid(rows, ("Host", "Python", "ssh options", "Memory", "Slots")), remark(advice)])


def advertised_view(machines: Sequence[Advertised], saved: Collection[str], program: str) -> View:
    if not machines:
        advice = (
            "A Mac does once Remote Login is on, and Linux with Avahi's ssh service. "
            f"Any machine that ssh reaches will do: `{program} hosts add HOST`."
        )
        return framed([alert("No machine on this network advertises ssh.", ""), remark(advice)])
    known = {address.rpartition("@")[2] for address in saved}
    rows = []
    for machine in machines:
        host = Host(machine.host, ssh_options=() if machine.port == 22 else ("-p", str(machine.port)))
        is_saved = known & {machine.host, machine.host.removesuffix(".local"), *machine.addresses}
        action = plain("already saved") if is_saved else code(_add_command(host, program))
        rows.append([plain(machine.name), plain(next(iter(machine.addresses), "–")), action])
    advice = "None was contacted. Any machine can advertise any name, so add only those that you know."
    return framed([grid(rows, ("Machine", "Address", "To add it")), remark(advice)])


def installed_view(host: Host, python: str, is_saved: bool, program: str) -> View:
    command = _add_command(host, program)
    advice = f"Check it with `{program} doctor`." if is_saved else f"To use it by default: `{command}`"
    return framed([heading(host.address, "set up", GOOD, python), remark(advice)])


def _add_command(host: Host, program: str) -> str:
    options = ["--ssh-options", shlex.join(host.ssh_options)] if host.ssh_options else []
    return f"{program} hosts add {shlex.join([host.address, *options])}"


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
            opacity = 0.7 if check.outcome == "ok" else 1
            detail = f'<span style="opacity:{opacity}">{prose(check.detail)}</span>'
            fix = f"<div><b>Fix:</b> {prose(check.fix)}</div>" if check.fix else ""
            words = f'<div style="white-space:pre-wrap">{detail}{fix}</div>'
            html_rows.append([f"<b>{escape(label)}</b>", mark(sign, style) + escape(check.name), words])
            first, *more = (check.detail + (check.fix and f"\nFix: {check.fix}")).split("\n")
            text_rows += [[label, f"{sign} {check.name}", first], *(["", "", line] for line in more)]
    return View(table(html_rows, align="top"), "\n".join(text_table(text_rows)))
