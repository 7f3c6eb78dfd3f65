"""Checks what a user passes to `load`, and brings it into one spelling."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

from exo_jupyter.config.adapter_files import ADAPTER_CONFIG, adapter_files, has_base, named_base
from exo_jupyter.config.conversions import gguf, refuse_hub_url
from exo_jupyter.config.hostfile import read_hosts
from exo_jupyter.config.model_cards import read_card_files
from exo_jupyter.config.model_files import names_in
from exo_jupyter.plugins.registry import declaration_of, engines_with
from exo_jupyter.plugins.selection import unfit_engines
from exo_jupyter.protocol.cards import HUB_ID, ModelCard
from exo_jupyter.protocol.checks import Checks
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.hosts import Host, SlurmAllocation
from exo_jupyter.protocol.load_options import BITS, CACHE_BITS, OPTIONS, LoadOptions
from exo_jupyter.protocol.model_spec import Dtype, ModelFacts, Strategy
from exo_jupyter.protocol.transports import TransportChoice

MAX_RANKS = 256
_MAX_ADAPTERS = 256
# For the other options, None stands until the plan decides.
DEFAULTS: dict[str, Any] = {
    "transport": "auto",
    "strategy": "pipeline",
    "engine": "auto",
    "dtype": "auto",
    "restarts": 2,
    "step_timeout": 300,
    "trust_remote_code": False,
}
_check = Checks(LoadError)


def default_name(source: str) -> str:
    return Path(source).name


def split_revision(given: str) -> tuple[str, str | None]:
    """The source and the revision of an adapter or a base, which are written "lab/lora@v2"."""
    source, _, revision = given.partition("@")
    return (source, revision) if revision and HUB_ID.fullmatch(source) else (given, None)


def load_options(given: Mapping[str, Any], folders: Sequence[str] = (os.curdir,)) -> LoadOptions:
    """Check what a user passed to `load`. None stands for the default.

    A relative `source` is looked for under each of the `folders` in turn.
    """
    _check.known_options(given, OPTIONS)
    given = DEFAULTS | {option: value for option, value in given.items() if value is not None}

    def whole(option: str, low: int, high: int) -> int | None:
        return _check.whole(option, given[option], low, high) if option in given else None

    source, card = _source_and_card("source", given.get("source"), folders)
    split = _split(given["split"]) if "split" in given else None
    engines = _engines(given["engine"])
    ranks = _rank_count(whole("ranks", 1, MAX_RANKS), split, engines)
    options = LoadOptions(
        source=source,
        name=_name(given.get("name", default_name(source))),
        ranks=ranks,
        strategy=_strategy(given["strategy"], split, engines),
        split=split,
        hosts=read_hosts(given["hosts"]) if "hosts" in given else None,
        interface=read_interface(given["interface"]) if "interface" in given else None,
        transport=_check.choice("transport", given["transport"], get_args(TransportChoice)),
        engine=engines[:1] if len(set(engines)) == 1 else engines,
        restarts=_check.whole("restarts", given["restarts"], 0, 1_000_000),
        threads=whole("threads", 1, 1024),
        dtype=_check.choice("dtype", given["dtype"], get_args(Dtype)),
        bits=_bits(given, "bits", BITS, "the weights as they are stored"),
        cache_bits=_bits(given, "cache_bits", CACHE_BITS, "a KV cache in the activations' dtype"),
        draft=_source_and_card("draft", given["draft"], folders)[0] if "draft" in given else None,
        adapters=_adapters(given["adapters"], folders) if "adapters" in given else None,
        base=_pinned("base", given["base"], folders) if "base" in given else _nearby_base(source, folders),
        context=whole("context", 8, 2**30),
        revision=_check.label("revision", given["revision"], 200) if "revision" in given else None,
        step_timeout=_check.real("step_timeout", given["step_timeout"], 1, 1_000_000),
        trust_remote_code=_check.flag("trust_remote_code", given["trust_remote_code"]),
        card=card,
    )
    if options.is_folder and options.revision:
        raise LoadError(
            f"{source} is a folder, which has no revisions. Leave out revision, or give a Hub id."
        )
    return options


def call_for_gradients(options: LoadOptions, facts: ModelFacts) -> str | None:
    """The line that loads a running model again so that it has gradients, and otherwise as it is."""
    unable = facts.declined | unfit_engines(options, has_adapters=bool(facts.adapter_bytes))
    having = [name for name in engines_with("gradients") if name not in unable]
    if not having:
        return None
    typed = {option: getattr(options, option) for option in OPTIONS}
    engine = next((name for name in having if name in facts.engines), having[0])
    typed |= {"engine": engine, "cache_bits": None, "replace": True}
    if facts.engines.keys() - set(having):  # cpu computes in float32, and has tensor splits of more models
        typed |= {"dtype": "float32", "strategy": "pipeline"}
    if isinstance(options.hosts, SlurmAllocation):
        typed["hosts"] = "slurm"
    usual = DEFAULTS | {"name": default_name(options.source)}
    named = (name for name in (*OPTIONS[1:], "replace") if typed[name] != usual.get(name))
    arguments = ", ".join([repr(options.source), *(f"{name}={_as_code(typed[name])}" for name in named)])
    return f"model = exo.load({arguments})"


def _as_code(value: object) -> str:
    if isinstance(value, Host):
        return repr(value.address) if value == Host(value.address) else f"exo.{value!r}"
    return f"[{', '.join(map(_as_code, value))}]" if isinstance(value, tuple) else repr(value)


def _adapters(value: object, folders: Sequence[str]) -> dict[str, str] | None:
    """A mapping, or a list in which each is named as a model is, unless it is written "NAME=SOURCE"."""
    if isinstance(value, Mapping):
        named = _check.items("adapters", list(value.items()), "", _MAX_ADAPTERS)
    else:
        listed = [value] if isinstance(value, str | os.PathLike) else value
        wanted = 'a mapping of names to folders or Hub ids, such as {"pirate": "./lora"}'
        named = list(map(_name_and_source, _check.items("adapters", listed, wanted, _MAX_ADAPTERS)))
    adapters = {}
    for given, each in named:
        source = _pinned("adapters" if given is None else f"adapters[{given!r:.60}]", each, folders)
        name = default_name(split_revision(source)[0]) if given is None else given
        if (name := _check.label("An adapter's name", name, 255)) in adapters:
            raise LoadError(f"Two adapters have the name {name!r}. Give each its own, as NAME=SOURCE.")
        if os.path.isabs(source) and not os.path.isfile(os.path.join(source, ADAPTER_CONFIG)):
            raise LoadError(
                f"{source} has no {ADAPTER_CONFIG}, so it is no adapter. Give the folder that PEFT or mlx-lm "
                "saved."
            )
        adapters[name] = source
    return adapters or None


def _name_and_source(value: object) -> tuple[str | None, object]:
    found = re.fullmatch("([^/=]+)=(.*)", value, re.DOTALL) if isinstance(value, str) else None
    return (found[1], found[2]) if found else (None, value)


def _pinned(option: str, value: object, folders: Sequence[str]) -> str:
    """A source that may have a revision, as `split_revision` reads it."""
    is_pinned = isinstance(value, str) and split_revision(value)[1] and not _nearby(value, folders)
    return _check.label(option, value, 4096) if is_pinned else _source_and_card(option, value, folders)[0]


def _nearby_base(source: str, folders: Sequence[str]) -> str | None:
    """The folder that an adapter names by a relative path, which transformers reads from where it runs."""
    names = names_in(Path(source)) if os.path.isabs(source) else set()
    if not adapter_files(names) or has_base(names):
        return None
    name, _ = named_base(Path(source))
    found = _nearby(name, folders) if name and not os.path.isabs(os.path.expanduser(name)) else None
    return found if found and os.path.isfile(os.path.join(found, "config.json")) else None


def _nearby(name: str, folders: Sequence[str]) -> str | None:
    return next(filter(os.path.isdir, (os.path.abspath(os.path.join(each, name)) for each in folders)), None)


def _source_and_card(option: str, value: object, folders: Sequence[str]) -> tuple[str, ModelCard | None]:
    """Finds what a source names: a model's folder, else a card's short name, else a Hub id."""
    source, card_files = _source(option, value, folders), read_card_files()
    card = card_files.named(source)
    card_files.warn()
    if card is None:
        return source, card_files.describing(source)
    if os.path.isabs(card.id) and not os.path.isdir(card.id):
        raise LoadError(f"The id in the model card {card.file} is {card.id}, which is no folder. Correct it.")
    return card.id, card


def _source(option: str, value: object, folders: Sequence[str]) -> str:
    """A Hub id or a folder, made absolute because the Manager's working directory is not the caller's."""
    if not isinstance(value, str | os.PathLike):
        _check.refuse(option, "a Hub id or a folder", value)
    text = _check.label(option, os.fspath(value) if isinstance(value, os.PathLike) else value, 4096)
    paths = dict.fromkeys(os.path.abspath(os.path.join(each, os.path.expanduser(text))) for each in folders)
    could_be_id = isinstance(value, str) and HUB_ID.fullmatch(text)
    for path in paths:
        has_config = any(os.path.exists(os.path.join(path, name)) for name in ("config.json", ADAPTER_CONFIG))
        if os.path.isdir(path) and (not could_be_id or has_config):
            return path
    refuse_hub_url(text)
    path = next(filter(os.path.isfile, paths), "")
    if path.endswith(".gguf"):
        raise gguf(*os.path.split(path))
    if path and not (could_be_id and read_card_files().named(text)):
        raise LoadError(
            f"{path} is a file. As {option}, give the folder with config.json and the safetensors weights."
        )
    if not could_be_id:
        raise LoadError(
            f"There is no folder {' or '.join(paths)}, and {text!r} is not a Hub id such as "
            f"'HuggingFaceTB/SmolLM2-135M-Instruct'. Check the spelling of {option}."
        )
    return text


def _name(value: object) -> str:
    name = _check.label("name", value, 255)
    if "/" in name or name in (".", ".."):
        _check.refuse("name", "free of '/', and more than dots", name)
    return name


def read_interface(value: object) -> str:
    text = _check.label("interface", value, 64)
    if re.fullmatch(r"[A-Za-z][\w.-]*", text, re.ASCII):
        return text
    with contextlib.suppress(ValueError):
        if "/" in text:
            return str(ipaddress.IPv4Network(text, strict=False))
    return _check.refuse("interface", "a name such as 'en0', or an IPv4 subnet such as '10.0.0.0/24'", text)


def _bits(given: Mapping[str, Any], option: str, allowed: tuple[int, ...], default: str) -> int | None:
    if (value := given.get(option)) is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) not in allowed:
        _check.refuse(option, f"{', '.join(map(str, allowed))}, or None for {default}", value)
    return int(value)


def _split(value: object) -> tuple[int, ...]:
    counts = _check.items("split", value, "a list with the number of layers for each rank", MAX_RANKS)
    if not counts:
        _check.refuse("split", "a list with one entry for each rank", value)
    return tuple(_check.whole("Each entry of split", count, 1, 100_000) for count in counts)


def _engines(value: object) -> tuple[str, ...]:
    names = (
        _check.items("engine", value, "", MAX_RANKS) if isinstance(value, list | tuple) and value else [value]
    )
    for name in names:
        if name != "auto":
            declaration_of(name if isinstance(name, str) else repr(name))
    return tuple(map(str, names))


def _strategy(value: object, split: tuple[int, ...] | None, engines: tuple[str, ...]) -> Strategy:
    strategy: Strategy = _check.choice("strategy", value, get_args(Strategy))
    if strategy == "tensor" and split:
        raise LoadError(
            "split counts each rank's layers, but with strategy='tensor' every rank has a slice of all of "
            "them. Leave out split, and give ranks."
        )
    if strategy == "tensor" and len(set(engines)) > 1:
        raise LoadError("The ranks of a tensor split all use the same engine. Name one, or use a pipeline.")
    return strategy


def _rank_count(ranks: int | None, split: tuple[int, ...] | None, engines: tuple[str, ...]) -> int | None:
    counts = {
        "ranks": ranks,
        "split": split and len(split),
        "engine": len(engines) if len(engines) > 1 else None,
    }
    stated = {option: count for option, count in counts.items() if count}
    if len(set(stated.values())) > 1:
        told = " and ".join(f"{option} asks for {count}" for option, count in stated.items())
        raise LoadError(f"The number of ranks is unclear: {told}. Give one entry for each rank.")
    return next(iter(stated.values()), None)
