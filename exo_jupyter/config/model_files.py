"""Chooses which of a folder's or a repository's files make up the model.

The Manager chooses from all of them, and each rank again from those that its host was sent. Both must come
to the same weights, so both choose here.
"""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from exo_jupyter.config import conversions
from exo_jupyter.config.adapter_files import adapter_files, has_base
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import File, read_json, stamp

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model
_SETTINGS = ("config.json", "generation_config.json", "hf_quant_config.json")
_TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "*.jinja", "chat_template.json"),
)
# transformers finds no weights under these names, and mlx-lm does, or wrote them once. The first that fits.
_SERIES = (r"model(\.safetensors)?[-_.]\d+(-of-\d+)?\.safetensors", r"weights(\.\d+)?\.safetensors")

ReadJson = Callable[[str], dict[str, Any]]  # a JSON file of the model, by its name


@dataclass(frozen=True)
class WeightSelection:
    """The weight files to read. One that an index or the config names need not exist."""

    files: tuple[str, ...]
    index: str | None = None  # the name of the index, if one applies
    weight_map: dict[str, str] = field(default_factory=dict)  # the file of each tensor, by that index


def choose_weights(
    source: str, names: Collection[str], read: ReadJson, revision: str | None = None
) -> WeightSelection:
    """The files that transformers would read, or else mlx-lm.

    Raises LoadError for any other format, with a remedy that fetches `revision`.
    """
    if named := read("config.json").get("transformers_weights") if "config.json" in names else None:
        is_index = str(named).endswith(".safetensors.index.json")
        name = _file_name(source, "config.json", named, ".json" if is_index else ".safetensors")
        if name not in names:
            raise LoadError(
                f"The config.json of {source} names {name} as its transformers_weights, and there is no such "
                "file. Put it there, or remove that setting."
            )
        return _indexed(source, name, read) if is_index else WeightSelection((name,))
    indexed = _indexed(source, INDEX, read) if INDEX in names else WeightSelection(())
    # An index beside the single file is left from an earlier save, unless that file is one of its shards.
    if SINGLE in names and not {SINGLE} < set(indexed.files):
        return WeightSelection((SINGLE,))
    if any(name in names for name in indexed.files):
        return indexed
    # A converted model often keeps the index of its source, which names files that it never had.
    if not conversions.pickled(names):
        for pattern in (*_SERIES, *([] if indexed.files else [r"model[^/]*\.safetensors"])):
            if found := sorted(name for name in names if re.fullmatch(pattern, name)):
                return WeightSelection(tuple(found))
    if indexed.files:
        return indexed
    raise conversions.no_weights(source, names, revision)


def select(
    source: str,
    names: Collection[str],
    read: ReadJson,
    *,
    with_code: bool,
    with_data: bool,
    revision: str | None = None,
) -> list[str]:
    """Those of `names` that a host may need. `with_data` adds all JSON and text, which code may read.

    An adapter is among them. Without its base, only its tokenizer comes with it, and never code.
    """
    conversions.refuse_unreadable_adapter(source, names, revision)
    weights, patterns, adapter = WeightSelection(()), list(_TOKENIZER), adapter_files(names)
    if not adapter or has_base(names):
        weights = choose_weights(source, names, read, revision)
        patterns += [*_SETTINGS, *["*.py"] * with_code, *["*.json", "*.txt"] * with_data]

    def is_wanted(name: str) -> bool:
        folder, _, base = name.rpartition("/")
        if name.endswith((".safetensors", ".index.json")):
            return name in weights.files or name == weights.index
        allowed = patterns if base == name else ("*.jinja",) if folder == _TEMPLATES else ()
        return not base.startswith(".") and any(fnmatchcase(base, pattern) for pattern in allowed)

    return sorted({*filter(is_wanted, names), *adapter})


def names_in(folder: Path) -> set[str]:
    paths = (*folder.glob("*"), *folder.glob(f"{_TEMPLATES}/*"))
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file()}


def lacking_weights(folder: Path, names: Collection[str]) -> tuple[str, ...] | None:
    """The weight files that a download lacks. None if it lacks more, or if nothing says which it should have.

    Raises LoadError if it has no weights that we read.
    """
    weights = choose_weights(str(folder), names, lambda name: read_json(folder / name))
    is_listed = weights.index or weights.files == (SINGLE,)
    has_others = "config.json" in names and any(name.startswith("tokenizer") for name in names)
    return tuple(name for name in weights.files if name not in names) if is_listed and has_others else None


def files_in(folder: Path, *, with_code: bool = False, with_data: bool = False) -> list[File]:
    """The model's files in a user's folder. Its notes, data and secrets stay out, unless asked for."""
    names = select(
        str(folder),
        names_in(folder),
        lambda name: read_json(folder / name),
        with_code=with_code,
        with_data=with_data,
    )
    found = {name: (folder / name).stat() for name in names}
    return [File(name, each.st_size, modified=stamp(each)) for name, each in found.items()]


def _indexed(source: str, index: str, read: ReadJson) -> WeightSelection:
    listed = read(index).get("weight_map", {})
    if not isinstance(listed, dict):
        raise LoadError(f"The weight_map in {index} of {source} is no JSON object. Download it again.")
    files = {file: _file_name(source, index, file, ".safetensors") for file in set(map(str, listed.values()))}
    weight_map = {tensor: files[str(file)] for tensor, file in listed.items()}
    return WeightSelection(tuple(sorted(set(files.values()))), index, weight_map)


def _file_name(source: str, where: str, given: object, suffix: str) -> str:
    name = os.path.normpath(str(given))
    if "/" in name or not name.endswith(suffix):
        raise LoadError(
            f"The {where} of {source} names {given!r} as weights. Only safetensors files that lie beside "
            "config.json are read: move them there, and name them so."
        )
    return name
