"""Loads a model folder's tokenizer, with the rules of its tokenizer.json and with its chat templates."""

import hashlib
import inspect
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from exo_jupyter.engines.torchless import import_transformers
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import decode_text, read_json

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tokenizer.jsonl")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_MORE_TEMPLATES = "additional_chat_templates"


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def load_tokenizer(folder: Path, model_type: str, trust_remote_code: bool = False) -> Any:
    """The model's transformers tokenizer."""
    # Without its files, transformers would build an empty tokenizer and raise nothing.
    if not has_vocabulary(folder):
        raise LoadError(f"{folder} has no tokenizer. Copy the model's tokenizer.json and its config there.")
    settings, *_ = (read_json(folder / name) for name in _SETTINGS)  # transformers would not name a bad one
    templates = chat_templates(folder)
    has_own_code = trust_remote_code and "auto_map" in settings
    import_transformers()
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # AutoTokenizer takes a class by its name, and that splits text by its own rules, not by the file's.
    from_file = (folder / "tokenizer.json").exists() and not has_own_code
    try:
        with _without_byte_order_marks(folder) as clean:
            tokenizer = (PreTrainedTokenizerFast if from_file else AutoTokenizer).from_pretrained(
                clean, trust_remote_code=trust_remote_code, local_files_only=True
            )
    except Exception as error:
        read_json(folder / "tokenizer.json")  # too large to check beforehand
        raise LoadError(
            f"The tokenizer in {folder} cannot be loaded ({type(error).__name__}: {error}). "
            "Copy the model's tokenizer.json and tokenizer_config.json there again."
        ) from None
    if templates:
        tokenizer.chat_template = templates
    # Training may leave these on. One would spell out a template's markers, and the other split at random.
    tokenizer.split_special_tokens = False
    if from_file:
        if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
            tokenizer.backend_tokenizer.model.dropout = None
        _name_special_tokens(tokenizer, settings.get("tokenizer_class"), model_type)
    return tokenizer


def has_vocabulary(folder: Path) -> bool:
    return any(file for pattern in _VOCABULARIES for file in folder.glob(pattern))


def tokenizer_digest(*folders: Path) -> str:
    """It differs between folders that may make other ids of a text or of messages."""
    digest = hashlib.sha256()
    for file in chain(*map(tokenizer_files, folders)):
        digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def tokenizer_files(folder: Path) -> list[Path]:
    """Only those that may be read: a folder often has others, and not every host is sent those."""
    is_whole = (folder / "tokenizer.json").exists() and "auto_map" not in read_json(folder / _SETTINGS[0])
    vocabularies = ("tokenizer.json",) if is_whole else (*_VOCABULARIES, "merges.txt", "tekken.json")
    templates = ("chat_template.jinja", "chat_template.json", f"{_MORE_TEMPLATES}/*.jinja")
    patterns = (*vocabularies, *_SETTINGS, *templates)
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def _name_special_tokens(tokenizer: Any, class_name: object, model_type: str) -> None:
    """Names the start and end tokens that older settings, such as GPT-2's, leave to the class."""
    if not (unnamed := {"bos_token", "eos_token"} - tokenizer.init_kwargs.keys()):
        return
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    class_name = class_name or TOKENIZER_MAPPING_NAMES.get(model_type)
    if kind := isinstance(class_name, str) and tokenizer_class_from_name(class_name.removesuffix("Fast")):
        for name, parameter in inspect.signature(kind.__init__).parameters.items():
            if name in unnamed and parameter.default in tokenizer.get_added_vocab():
                setattr(tokenizer, name, parameter.default)


def chat_templates(folder: Path) -> str | dict[str, str] | None:
    """One template, or several by name. As in transformers, chat_template.jinja outdates those in JSON."""
    if (main := folder / "chat_template.jinja").exists():
        templates = {"default": _template_in(main)}
    else:
        templates = _templates_in(folder / "chat_template.json")
        templates |= _templates_in(folder / "tokenizer_config.json")
    templates |= {file.stem: _template_in(file) for file in folder.glob(f"{_MORE_TEMPLATES}/*.jinja")}
    return templates if templates.keys() - {"default"} else templates.get("default")


def _template_in(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LoadError(f"{path} cannot be read ({error}). Save it as UTF-8, or download it again.") from None


def _templates_in(path: Path) -> dict[str, str]:
    try:
        stated = msgspec.convert(
            read_json(path).get("chat_template") or {}, str | dict[str, str] | list[_NamedTemplate]
        )
    except msgspec.ValidationError as error:
        raise LoadError(
            f"The chat_template in {path} must be a string, or a list of named templates ({error}). Mend it."
        ) from None
    if isinstance(stated, list):
        return {each.name: each.template for each in stated}
    return {"default": stated} if isinstance(stated, str) else dict(stated)


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """A folder whose text files are plain UTF-8, since transformers takes only a folder, and only those."""
    marked = dict(_marked_texts(folder))
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for file in folder.iterdir():
            if file in marked:
                Path(scratch, file.name).write_bytes(marked[file].encode())
            elif file.name != _MORE_TEMPLATES:  # `chat_templates` has read those
                Path(scratch, file.name).symlink_to(file.absolute())
        yield Path(scratch)


def _marked_texts(folder: Path) -> Iterator[tuple[Path, str]]:
    """The files that begin with a byte order mark, as editors on Windows write them."""
    for path in chain(*map(folder.glob, ("*.json", "*.txt", "*.jinja", f"{_MORE_TEMPLATES}/*.jinja"))):
        with suppress(OSError, ValueError), path.open("rb") as file:  # it may be no part of the model
            if json.detect_encoding(file.read(4)) in ("utf-8-sig", "utf-16"):
                yield path, decode_text(path.read_bytes())
