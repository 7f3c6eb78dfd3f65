"""Saved hosts, advertised ones, and one that has just been set up. `program` is what the user typed first."""

import shlex
from collections.abc import Collection, Sequence

from exo_jupyter.display.markup.elements import GOOD, View, alert, code, framed, grid, heading, plain, remark
from exo_jupyter.protocol.hosts import LOCALHOST, Advertised, Host
from exo_jupyter.protocol.units import size


def hosts_view(hosts: Sequence[Host], program: str) -> View:
    if not hosts:
        return framed(
            [
                alert("No host is saved, so models run on this machine.", ""),
                remark(
                    f"Add one with `{program} hosts add HOST`. For suggestions: `{program} hosts discover`"
                ),
            ]
        )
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
    return framed(
        [
            grid(rows, ("Host", "Python", "ssh options", "Memory", "Slots")),
            remark(f"Without --hosts, a load chooses among {also}these. `{program} doctor` checks them."),
        ]
    )


def advertised_view(machines: Sequence[Advertised], saved: Collection[str], program: str) -> View:
    if not machines:
        return framed(
            [
                alert("No machine on this network advertises ssh.", ""),
                remark(
                    "A Mac does once Remote Login is on, and Linux with Avahi's ssh service. "
                    f"Any machine that ssh reaches will do: `{program} hosts add HOST`."
                ),
            ]
        )
    known = {address.rpartition("@")[2] for address in saved}
    rows = []
    for machine in machines:
        host = Host(machine.host, ssh_options=() if machine.port == 22 else ("-p", str(machine.port)))
        is_saved = known & {machine.host, machine.host.removesuffix(".local"), *machine.addresses}
        action = plain("already saved") if is_saved else code(_add_command(host, program))
        rows.append([plain(machine.name), plain(next(iter(machine.addresses), "–")), action])
    return framed(
        [
            grid(rows, ("Machine", "Address", "To add it")),
            remark(
                "None was contacted. Any machine can advertise any name, so add only those that you know."
            ),
        ]
    )


def installed_view(host: Host, python: str, is_saved: bool, program: str) -> View:
    command = _add_command(host, program)
    advice = f"Check it with `{program} doctor`." if is_saved else f"To use it by default: `{command}`"
    return framed([heading(host.address, "set up", GOOD, python), remark(advice)])


def _add_command(host: Host, program: str) -> str:
    options = ["--ssh-options", shlex.join(host.ssh_options)] if host.ssh_options else []
    return f"{program} hosts add {shlex.join([host.address, *options])}"
