"""Loads models, and finds those that are loaded."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from exo_jupyter.client.model import Model
from exo_jupyter.client.presenter import DisplayList, presenter
from exo_jupyter.client.rpc.connection import expect, shared_connection
from exo_jupyter.client.rpc.inbox import Inbox
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import ExoError, LoadError
from exo_jupyter.protocol.hosts import Host
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.client import (
    Describe,
    Described,
    Listing,
    ListModels,
    Load,
    Logs,
    ModelRef,
    ReadLogs,
    Replace,
    Response,
)
from exo_jupyter.protocol.status import LogLine, ModelInfo

_CANCEL_SECONDS = 1.0  # killing the ranks takes milliseconds; an interrupt waits no longer than this for it
_REFRESH_SECONDS = 0.1
_HUB_PATHS = ("HF_HOME", "HF_HUB_CACHE", "HF_XET_CACHE", "HF_TOKEN_PATH")

_recent: list[str] = []  # the names that this process has loaded or asked for, the latest first


class Models(DisplayList[Model]):
    """A list of models."""


def load(
    source: str | os.PathLike[str],
    *,
    ranks: int | None = None,
    hosts: Sequence[str | Host] | str | os.PathLike[str] | None = None,
    interface: str | None = None,
    transport: str = "auto",
    strategy: str = "pipeline",
    split: Sequence[int] | None = None,
    engine: str | Sequence[str] = "auto",
    threads: int | None = None,
    dtype: str = "auto",
    bits: int | None = None,
    cache_bits: int | None = None,
    draft: str | os.PathLike[str] | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | Sequence[str | os.PathLike[str]] | None = None,
    base: str | os.PathLike[str] | None = None,
    name: str | None = None,
    context: int | None = None,
    revision: str | None = None,
    replace: bool = False,
    restarts: int = 2,
    step_timeout: float = 300,
    trust_remote_code: bool = False,
) -> Model:
    """Start a model on its ranks, or return it at once if it already runs with these options.

    Progress shows in a notebook, and on stderr if that is a terminal.

    Args:
        source: A Hugging Face Hub id, a short name from `catalog`, or a folder with config.json, a tokenizer
            and safetensors weights. A LoRA adapter is loaded with its base, and applies by default.
        ranks: How many processes share the layers. Default: one for each host that is worth using.
        hosts: Names for ssh, `Host`s, a hostfile, or "slurm" for the nodes of the current allocation.
            Default: this machine and the saved hosts.
        interface: The network for the ranks, as "en0" or "10.0.0.0/24". Default: one that all hosts share.
        transport: What carries the ranks' traffic. "auto" and "encrypted" expose nothing to the network.
            Between machines, "mpi" and "ucx" (for InfiniBand and RoCE) are for networks that you trust.
        strategy: "pipeline" gives each rank some of the layers. "tensor" gives each a slice of every layer,
            which makes one request faster, but needs a quick link between the ranks.
        split: The number of layers for each rank, such as [10, 20]. Default: by memory and speed.
        engine: "auto", a name from `list_engines`, or a list with one for each rank.
        threads: For each rank that computes on a CPU. Default: the machine's cores, shared among the ranks.
        dtype: The precision: "auto", "float32" (the exact one), "bfloat16" or "float16".
        bits: 4 or 8, to quantise the weights while loading. Default: as they are stored.
        cache_bits: 16 or 8, to store keys and values in fewer bits, so that more tokens fit. It changes
            results slightly. Default: as the activations.
        draft: A much smaller model with the same vocabulary, given as `source` is. It guesses tokens ahead,
            which makes replies faster and leaves them the same, but for rounding on mlx. It rests while it
            does not pay.
        adapters: LoRA adapters from PEFT or mlx-lm, by name, which each call may choose among. Each is a
            folder or a Hub id, which may end in "@revision". In a list, they are named as models are.
        base: For a `source` that is an adapter, the model under it, given as an adapter is. Default: the one
            in its folder, or else the one that it names.
        name: What notebooks call it. Default: the last part of the id or the folder.
        context: The most tokens in a prompt and its reply. Default: the model's, as far as memory allows.
        revision: A branch, tag or commit on the Hub. Default: the cached copy if there is one, else main.
        replace: Replace a model that has this name and other options, with its caches and requests, even if
            other notebooks use it. If this load fails or is interrupted, that model stays.
        restarts: How often the model is relaunched after losing a rank. Requests then carry on. A loss that
            is traced to one request fails that request and is not counted, but 0 never relaunches.
        step_timeout: Seconds after which a rank that is stuck in one step counts as lost.
        trust_remote_code: Allow Python code that comes with the model to run.

    Raises:
        LoadError: It cannot be planned, fetched or started.
    """
    given = dict(locals())
    del given["replace"]
    options = load_options(given)
    return start_and_show(options, "always" if Checks(LoadError).flag("replace", replace) else "never")


def models() -> list[Model]:
    """The models of this process's server, or else its own, oldest first."""
    return Models(Model(shared_connection(), info) for info in listing())


def get(name: str) -> Model:
    """The model with this name, or else this source or short name. Raises ExoError if there is none."""
    connection = shared_connection()
    target = ModelRef(Checks(ExoError).label("name", name, 4096))
    return Model(connection, connection.ask(Describe(target), Described).info)


def start_and_show(options: LoadOptions, replace: Replace) -> Model:
    """Load with a display of the progress, and make it the model that this process last used."""
    remember(options.name)  # also if it fails, when its log is wanted most
    model: Model = presenter().show_load(partial(start, options, replace))
    return model


def start(options: LoadOptions, replace: Replace, on_progress: Callable[[ModelInfo], None]) -> Model:
    """Ask the Manager to load a model, and wait until it is ready. An interrupt cancels the load.

    `on_progress` is called on this thread, for each change and regularly between them.
    """
    connection = shared_connection()
    inbox: Inbox[Response] = Inbox()
    call = connection.start(Load(options, replace, hub_settings()), inbox.put)
    try:
        for index, response in enumerate(inbox.follow()):
            loaded = expect(response, Described)
            while loaded.info.status == "loading":
                on_progress(loaded.info)
                inbox.wait(index + 2, _REFRESH_SECONDS)
                if len(inbox.items) > index + 1 or inbox.closed:
                    break
    finally:
        call.cancel()
        inbox.wait(timeout=_CANCEL_SECONDS)
    for warning in filter(None, (loaded.info.warning, loaded.info.exposure) if loaded.started else ()):
        warnings.warn_explicit(f"{options.name}: {warning}", UserWarning, "exo_jupyter", 0)
    return Model(connection, loaded.info, started=loaded.started)


def hub_settings() -> dict[str, str]:
    """This process's HF_* variables, with whole paths, since the Manager has another working directory."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    for name in filter(settings.get, _HUB_PATHS):
        settings[name] = os.path.abspath(os.path.expandvars(os.path.expanduser(settings[name])))
    return settings


def remember(name: str) -> None:
    _recent[:] = [name, *(other for other in _recent if other != name)]


def recent_names() -> list[str]:
    return list(_recent)


def listing() -> tuple[ModelInfo, ...]:
    return shared_connection().ask(ListModels(), Listing).models


def logs(name: str) -> tuple[LogLine, ...]:
    """The recent log of the model that has this name, or last had it."""
    return shared_connection().ask(ReadLogs(ModelRef(name)), Logs).lines
