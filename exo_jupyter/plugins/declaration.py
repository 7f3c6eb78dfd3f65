"""What an engine tells exo-jupyter about itself, through an entry point in the group `exo_jupyter.engines`.

The kernel, the server and every host's agent import a declaration, so its module imports no model code.
"""

import importlib.util
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal, NamedTuple, get_args

# Each is the `key` of a Capability in `engines.base`.
CapabilityName = Literal[
    "cache_access", "swap", "probes", "weights", "gradients", "adapters", "tensor_parallel"
]
CAPABILITIES: tuple[CapabilityName, ...] = get_args(CapabilityName)


class Lack(NamedTuple):
    """Why an engine cannot run on a machine."""

    reason: str  # a clause: "clang is not installed"
    install: str = ""  # a shell command that mends it, if there is one

    @property
    def remedy(self) -> str:
        return f"Install it with `{self.install}`." if self.install else ""


class EngineCosts(NamedTuple):
    """What the planner allows for a rank of an engine, beside the model."""

    process_bytes: float = 200e6  # Python, with the engine's libraries
    all_reduce_seconds: float = 0.0001  # in a tensor split: a rank's own time for one, beside the network's


class AutoOrder(NamedTuple):
    """An engine's place among those that engine="auto" tries, lowest first. Ours lie from 10 to 40."""

    on_cpu: int
    on_gpu: int  # on a host where it would use one


class Gpu(NamedTuple):
    """The GPU that an engine's build expects on a machine."""

    kind: str  # as users know it: "CUDA"
    # A Python program that prints the bytes that the engine may use in all and now. It fails without a GPU.
    query: str
    unified: bool = False  # whether those are a part of the machine's own memory
    advice: str = ""  # for `doctor`, if the query fails


@dataclass(frozen=True, kw_only=True)
class EngineDeclaration:
    """An engine, as the rest of exo-jupyter knows it. Its name is that of its entry point.

    Attributes:
        summary: What it runs, in a few words.
        engine: Its subclass of `Engine`, as "module:name".
        survey: Its `survey(checkpoint, request)`, as "module:name". That returns a Structure and EngineFacts
            without reading weights, or raises Unsupported. It runs on the Jupyter machine.
        screen: A function like `survey` that works without `requires`, and does no more than raise
            Unsupported where installing them would not help. Only for an engine that `auto` takes.
        capabilities: The optional parts of the interface that its class has.
        quantises: Whether it takes `bits=`.
        max_threads: The most that a rank uses, if it does not follow `Shard.threads`.
        requires: The distributions without which it does not run. `hosts setup` installs them.
        packages: Other distributions whose versions can change its results.
        model_code: The distribution whose code its survey reads. A host needs this machine's version.
        extra: The extra of the declaring distribution that installs `requires`, if they are optional. The
            engine runs only with versions that this allows.
        check: Says what else it lacks on this machine, if anything. It must be quick.
        gpu: Says which GPU it would use on this machine, if any. It must be quick too.
        costs: For the planner.
        auto: When `auto` takes it. None: only if it is asked for by name.
        isolated: Whether its libraries get a process to themselves. Then its survey has its own, and it runs
            a draft only for a model that it runs too.
    """

    summary: str = ""
    engine: str
    survey: str
    screen: str | None = None
    capabilities: tuple[CapabilityName, ...] = ()
    quantises: bool = False
    max_threads: int | None = None
    requires: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    model_code: str | None = None
    extra: str | None = None
    check: Callable[[], Lack | None] = lambda: None
    gpu: Callable[[], Gpu | None] = lambda: None
    costs: EngineCosts = EngineCosts()  # noqa: RUF009
    auto: AutoOrder | None = None
    isolated: bool = True

    def __post_init__(self) -> None:
        kinds: dict[str, Any] = {"costs": EngineCosts, "auto": AutoOrder | None, "max_threads": int | None}
        kinds |= dict.fromkeys(("summary", "engine", "survey"), str)
        kinds |= dict.fromkeys(("capabilities", "requires", "packages"), tuple | list | frozenset | set)
        for field, kind in kinds.items():
            if not isinstance(value := getattr(self, field), kind):
                raise TypeError(f"{field} must be {getattr(kind, '__name__', kind)}, not {value!r}")
        if unknown := [name for name in self.capabilities if name not in CAPABILITIES]:
            raise ValueError(f"{unknown[0]!r} is not one of the capabilities {', '.join(CAPABILITIES)}")


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def pip_install(*requirements: str) -> str:
    """The command that installs them into this Python. An environment that uv made has no pip."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])
