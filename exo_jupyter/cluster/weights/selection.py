"""Which of a repository's or a folder's files belong to the model."""

from fnmatch import fnmatchcase
from pathlib import Path

from exo_jupyter.protocol.files import own_cache

WEIGHTS = "model*.safetensors"
TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model
_OWN = (
    *("config.json", "generation_config.json", "hf_quant_config.json", "model.safetensors.index.json"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "tekken.json"),
    *("*.model", "*.tiktoken", "*.jinja", "chat_template.json"),
)


def is_wanted(name: str, with_code: bool, in_folder: bool = False) -> bool:
    """A folder may also hold notes, data and secrets. Those stay here, unless its code might read them."""
    others = ["*.json", "*.txt"] if with_code or not in_folder else []
    patterns = (WEIGHTS, *_OWN, *others, *(["*.py"] if with_code else []))
    folder, _, base = name.rpartition("/")
    if folder == TEMPLATES:
        patterns = ("*.jinja",)
    elif base != name:
        return False
    return not base.startswith(".") and any(fnmatchcase(base, pattern) for pattern in patterns)


def outline_folder(source: str, revision: str) -> Path:
    """Holds a revision's list of files and its weights' headers, so that it can be planned offline."""
    return own_cache() / "outlines" / source.replace("/", "--") / revision
