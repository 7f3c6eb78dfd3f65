"""The tokenizer and chat template that an adapter was trained with, which trainers save beside it."""

import filecmp
import tempfile
from pathlib import Path
from typing import Any

from exo_jupyter.rank.text_worker.tokenizer import (
    chat_templates,
    has_vocabulary,
    load_tokenizer,
    tokenizer_files,
)

# Text on which tokenizers with one vocabulary can differ, by their rules.
_SAMPLE = " Hello,  wörld!\n\n\tIt's 12345.67 cafe\u0301 naïve ｆull 你好 🙂 x_1 = f(y)  2\n\n3 \n"


def own_tokenizer(adapter: Path, base: Path) -> Path | None:
    """`adapter`, unless all that it has of a tokenizer and of templates is a copy of what `base` has."""
    pairs = ((file, base / file.relative_to(adapter)) for file in tokenizer_files(adapter))
    is_copy = all(theirs.is_file() and filecmp.cmp(ours, theirs, shallow=False) for ours, theirs in pairs)
    return None if is_copy and chat_templates(adapter) in (None, chat_templates(base)) else adapter


def tuned_tokenizer(base: Path, adapter: Path | None, model_type: str, trust_remote_code: bool) -> Any:
    """The tokenizer in `adapter`, with what that lacks from `base`. An adapter's settings run no code."""
    if adapter is None:
        return load_tokenizer(base, model_type, trust_remote_code)
    if has_vocabulary(adapter):
        tokenizer = load_tokenizer(adapter, model_type)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            files = (file for folder in (base, adapter) for file in tokenizer_files(folder))
            for name, file in {file.name: file for file in files}.items():
                Path(scratch, name).symlink_to(file.absolute())
            tokenizer = load_tokenizer(Path(scratch), model_type)
    tokenizer.chat_template = chat_templates(adapter) or chat_templates(base)
    return tokenizer


def difference(own: Any, used: Any) -> str:
    """What an adapter's `own` tokenizer has that would change its prompts or replies; "" if nothing."""
    entries = own.get_vocab().items() ^ used.get_vocab().items()
    differences = {
        "another chat template": own.chat_template != used.chat_template,
        # Trainers add a token for padding, which no prompt has.
        "another vocabulary": any(token not in (own.pad_token, used.pad_token) for token, _ in entries),
        "another start or end token": _ends(own) != _ends(used),
    }
    return next((words for words, differs in differences.items() if differs), "")


def splits_alike(own: Any, used: Any) -> bool:
    return bool(own.encode(_SAMPLE) == used.encode(_SAMPLE))


def _ends(tokenizer: Any) -> tuple[object, ...]:
    """The tokens that it names, and those that it puts around a text."""
    return tokenizer.bos_token, tokenizer.eos_token, tokenizer.encode("")
