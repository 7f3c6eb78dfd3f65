"""The commands that `%exo` and `exo-jupyter` share, and how either finds and runs one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from exo_jupyter.client import hosts
from exo_jupyter.client.api_key import show_key
from exo_jupyter.client.catalog import Catalog, catalog
from exo_jupyter.client.plan import Plan, plan
from exo_jupyter.commands import flags
from exo_jupyter.commands.flags import Syntax
from exo_jupyter.display.listings import DisplayList, Findings
from exo_jupyter.display.live.progress import Activity, show
from exo_jupyter.display.live.surfaces import in_notebook
from exo_jupyter.display.markup.elements import View
from exo_jupyter.display.views.hosts import advertised_view, hosts_view, installed_view
from exo_jupyter.protocol.hosts import Advertised, Host

Given = dict[str, Any]


class Command(NamedTuple):
    syntax: Syntax
    run: Callable[[Given], object]  # shows what it returns


def find(commands: Mapping[str, Command], words: Sequence[str]) -> tuple[str, list[str]]:
    """The name that `words` begin with, which may have two words and may be unknown, and the rest."""
    has_family = any(name.startswith(f"{words[0]} ") for name in commands)
    length = 2 if has_family and len(words) > 1 and not words[1].startswith("-") else 1
    return " ".join(words[:length]), list(words[length:])


def dispatch(program: str, commands: Mapping[str, Command], words: Sequence[str]) -> object:
    """None if help was asked for."""
    name, rest = find(commands, words)
    family = {other: each.syntax for other, each in commands.items() if other.split()[0] == words[0]}
    if name not in commands:
        raise flags.unknown_command(program, name, family or commands)
    if name == words[0] and len(family) > 1 and flags.asks_for_help(rest):
        print(flags.overview(program, family))
        return None
    given = commands[name].syntax.parse(rest)
    return None if given is None else commands[name].run(given)


def shared_commands(program: str) -> dict[str, Command]:
    def command(
        name: str, summary: str, example: str, run: Callable[[Given], object], *taken: flags.Flag
    ) -> tuple[str, Command]:
        return name, Command(Syntax(f"{program} {name}", summary, example, taken), run)

    access = (flags.HOST, flags.PYTHON, flags.SSH_OPTIONS)
    return dict(
        [
            command(
                "plan",
                "Show where a model's layers would go, without fetching its weights.",
                "HuggingFaceTB/SmolLM2-1.7B-Instruct --hosts localhost,me@studio",
                _plan,
                flags.SOURCE,
                *flags.LOAD,
            ),
            command(
                "catalog",
                "List the models that have cards, and which of them fit the hosts.",
                "--hosts localhost,me@studio",
                _catalog,
                flags.HOSTS,
            ),
            command(
                "doctor",
                "Check the hosts and the links between them.",
                "--hosts localhost,me@studio",
                _doctor,
                flags.HOSTS,
                flags.INTERFACE,
                flags.SELF_TEST,
            ),
            command(
                "key",
                "Give the API key, which opens exo/v1 and nothing else.",
                "--rotate",
                lambda given: show_key(**given),
                flags.Flag("--rotate", "replace it; the old one stops working at once"),
            ),
            command("hosts", "List the saved hosts.", "", lambda given: _listed(hosts.saved(), program)),
            command(
                "hosts add",
                "Save a host, for every load without --hosts.",
                'me@studio --ssh-options "-p 2222" --memory 12GB',
                lambda given: _listed(hosts.add(Host(**given)), program),
                *access,
                flags.MEMORY,
                flags.SLOTS,
            ),
            command(
                "hosts remove",
                "Forget a saved host.",
                "me@studio",
                lambda given: _listed(hosts.remove(given["address"]), program),
                flags.HOST,
            ),
            command(
                "hosts discover",
                "Suggest machines that advertise ssh, without connecting to any.",
                "",
                lambda given: _discover(program),
            ),
            command(
                "hosts setup",
                "Install this version on a host that has only ssh and Python.",
                "me@studio",
                lambda given: _setup(Host(**given), program),
                flags.HOST,
                flags.BASE_PYTHON,
                flags.SSH_OPTIONS,
            ),
        ]
    )


def _plan(given: Given) -> Plan:
    made = plan(**given)
    _print(made, made._view())
    return made


def _catalog(given: Given) -> Catalog:
    found = catalog(**given)
    show(found, found._view())
    return found


def _doctor(given: Given) -> Findings:
    with Activity("Checking the hosts", "and the links between them") as activity:
        findings = Findings(hosts.doctor(**given, on_progress=activity.report).checks)
        activity.become(findings, findings._view())
    _print(findings, findings._view())
    return findings


def _listed(saved: Sequence[Host], program: str) -> DisplayList[Host]:
    listed = DisplayList(saved, partial(hosts_view, program=program))
    show(listed, listed._view())
    return listed


def _discover(program: str) -> DisplayList[Advertised]:
    saved = [host.address for host in hosts.saved()]
    with Activity("Listening", "for machines that advertise ssh") as activity:
        found = DisplayList(hosts.discover(), partial(advertised_view, saved=saved, program=program))
        activity.become(found, found._view())
    _print(found, found._view())
    return found


def _setup(host: Host, program: str) -> str:
    with Activity(f"Setting up {host.address}", "connecting") as activity:
        python = hosts.setup(host, activity.report)
        view = installed_view(host, python, host.address in [each.address for each in hosts.saved()], program)
        activity.become(python, view)
    _print(python, view)
    return python


def _print(value: object, view: View) -> None:
    """In a notebook, an activity has already become the view."""
    if not in_notebook():
        show(value, view)
