"""The commands that `%exo` and `exo-jupyter` share, and how either finds and runs one."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from exo_jupyter.client import hosts
from exo_jupyter.client.api_key import api_key, masked
from exo_jupyter.client.catalog import catalog
from exo_jupyter.client.engines import list_engines
from exo_jupyter.client.plan import plan
from exo_jupyter.client.presenter import Item
from exo_jupyter.client.storage import remove_stored, storage
from exo_jupyter.commands import flags
from exo_jupyter.commands.flags import Flag, Syntax
from exo_jupyter.display.live.progress import Activity
from exo_jupyter.display.live.surfaces import in_notebook
from exo_jupyter.display.markup.elements import View, code, framed, remark
from exo_jupyter.display.presenter import RenderedList, show, show_wait, view_of
from exo_jupyter.display.views.hosts import advertised_view, diagnosis_view, hosts_view, installed_view
from exo_jupyter.protocol.diagnosis import Check
from exo_jupyter.protocol.hosts import Advertised, Host

Given = dict[str, Any]

STORED = Flag("name", "one that is listed, a short name, or a folder whose copies go", "NAME", required=True)
_HIDDEN = (
    "The rest is hidden, since outputs are saved with the notebook. In code, pass `exo.api_key()`. "
    "To copy it, run `exo-jupyter key` in a terminal."
)


class Subcommand(NamedTuple):
    syntax: Syntax
    run: Callable[[Given], object]  # shows what it returns


class Findings(RenderedList[Check]):
    """A list of checks. Each has `subject`, `name`, `outcome`, `detail` and `fix`."""

    @property
    def ok(self) -> bool:
        """Whether none failed. There may be warnings."""
        return all(check.outcome != "failed" for check in self)


def find(commands: Mapping[str, Subcommand], words: Sequence[str]) -> tuple[str, list[str]]:
    """The name that `words` begin with, which may have two words and may be unknown, and the rest."""
    has_family = any(name.startswith(f"{words[0]} ") for name in commands)
    length = 2 if has_family and len(words) > 1 and not words[1].startswith("-") else 1
    return " ".join(words[:length]), list(words[length:])


def dispatch(program: str, commands: Mapping[str, Subcommand], words: Sequence[str]) -> object:
    """Run the command that `words` name, and return its result, or None if help was asked for."""
    name, rest = find(commands, words)
    family = {other: each.syntax for other, each in commands.items() if other.split()[0] == words[0]}
    if name not in commands:
        raise flags.unknown_command(program, name, family or commands)
    if name == words[0] and len(family) > 1 and flags.asks_for_help(rest):
        print(flags.overview(program, family))
        if not commands[name].syntax.flags:
            return None
        print()
    given = commands[name].syntax.parse(rest)
    return None if given is None else commands[name].run(given)


def shared_commands(program: str) -> dict[str, Subcommand]:
    """The commands by name, with `program` in their help and their advice."""
    commands = {}

    def add(name: str, summary: str, example: str, run: Callable[[Given], object], *taken: Flag) -> None:
        commands[name] = Subcommand(Syntax(f"{program} {name}", summary, example, taken), run)

    access = (flags.HOST, flags.PYTHON, flags.SSH_OPTIONS)
    add(
        "plan",
        "Show where a model's layers would go, without fetching its weights.",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --hosts localhost,me@studio",
        lambda given: _printed(plan(**given)),
        flags.SOURCE,
        *flags.LOAD,
    )
    add(
        "catalog",
        "List the models that have cards, and which of them fit the hosts.",
        "--hosts localhost,me@studio",
        lambda given: show(catalog(**given)),
        flags.HOSTS,
    )
    add("engines", "List the engines, and what each can do.", "", lambda given: show(list_engines()))
    add(
        "storage",
        "List the models on each host's disk.",
        "--hosts localhost,me@studio",
        lambda given: show(storage(**given)),
        flags.HOSTS,
    )
    add(
        "storage remove",
        "Delete a model that is not in use from the hosts' disks.",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct --hosts me@studio",
        lambda given: show(remove_stored(**given)),
        STORED,
        flags.HOSTS,
    )
    add(
        "doctor",
        "Check the hosts and the links between them.",
        "--hosts localhost,me@studio",
        _doctor,
        flags.HOSTS,
        flags.INTERFACE,
        flags.SELF_TEST,
    )
    add(
        "key",
        "Give the API key, which opens exo/v1 and nothing else.",
        "--rotate",
        lambda given: _key(**given),
        Flag("--rotate", "replace it; the old one stops working at once"),
    )
    add("hosts", "List the saved hosts.", "", lambda given: _listed(hosts.saved(), program))
    add(
        "hosts add",
        "Save a host, for every load without --hosts.",
        'me@studio --ssh-options "-p 2222" --memory 12GB',
        lambda given: _listed(hosts.add(Host(**given)), program),
        *access,
        flags.MEMORY,
        flags.SLOTS,
    )
    add(
        "hosts remove",
        "Forget a saved host.",
        "me@studio",
        lambda given: _listed(hosts.remove(given["address"]), program),
        flags.HOST,
    )
    add(
        "hosts discover",
        "Suggest machines that advertise ssh, without connecting to any.",
        "",
        lambda given: _discover(program),
    )
    add(
        "hosts setup",
        "Install this version on a host that has only ssh and Python.",
        "me@studio",
        lambda given: _setup(program, **given),
        flags.HOST,
        flags.ENGINES,
        flags.BASE_PYTHON,
        flags.SSH_OPTIONS,
    )
    return commands


def _key(rotate: bool = False) -> str:
    key = api_key(rotate=rotate)
    return show(key, framed([code(masked(key)), remark(_HIDDEN)]) if in_notebook() else View("", key))


def _doctor(given: Given) -> Findings:
    with Activity("Checking the hosts", "and the links between them") as activity:
        findings = Findings(hosts.doctor(**given, on_progress=activity.report).checks, diagnosis_view)
        activity.become(findings, view_of(findings))
    return _printed(findings)


def _listed(saved: Sequence[Host], program: str) -> list[Host]:
    return show(RenderedList(saved, partial(hosts_view, program=program)))


def _discover(program: str) -> list[Advertised]:
    render = partial(advertised_view, saved=[host.address for host in hosts.saved()], program=program)
    doing = "for machines that advertise ssh"
    return _printed(show_wait("Listening", doing, lambda: RenderedList(hosts.discover(), render), keep=True))


def _setup(program: str, engines: Sequence[str] | None = None, **access: Any) -> str:
    host = Host(**access)
    with Activity(f"Setting up {host.address}", "connecting") as activity:
        python = hosts.setup(host, activity.report, engines=engines)
        view = installed_view(host, python, host.address in [each.address for each in hosts.saved()], program)
        activity.become(python, view)
    return _printed(python, view)


def _printed(value: Item, view: View | None = None) -> Item:
    """Show the result of an activity, except in a notebook, where the activity has become its view."""
    return value if in_notebook() else show(value, view)
