"""What a journal keeps of a run's model, edits and prompts, to tell that run from any other."""

import msgspec
import numpy as np

from exo_jupyter.client.interventions.edit_specs import packed
from exo_jupyter.client.journal import digested
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.llm.requests import Outlined, Prompt, Text, TokenIds
from exo_jupyter.protocol.status import AdapterInfo, ModelInfo


def model_settings(info: ModelInfo, outline: Outlined, adapter: AdapterInfo | None) -> dict[str, str]:
    """All of a model that decides its activations. The split and the engine do not."""
    tuning = [adapter.digest] if adapter else []
    return {
        "adapter": digested(adapter.digest.encode()) if adapter else "none",
        # With the adapter, since a journal that names none is taken to agree with any.
        "weights": digested(" ".join([*(layer.digest for layer in outline.layers), *tuning]).encode()),
        "the tokenizer or its template": digested(outline.tokenizer.encode()),
        "dtype": info.dtype,
        "cache_bits": str(info.cache_bits),
        **{f"the model's {name}": digested(each.encode()) for name, each in outline.settings.items()},
    }


def edits_setting(given: object) -> str:
    edits, hooks = packed(given, seed=0)  # so that only seeds of their own tell edits apart
    # Without the defaults, a field that a later release adds changes no digest.
    fields = msgspec.structs.fields(EditSpec)
    stated = [
        {f.name: value for f in fields if (value := getattr(edit, f.name)) != f.default} for edit in edits
    ]
    return digested(msgspec.msgpack.encode([stated, [hook.seed for hook in hooks]])) if edits else "none"


def prompt_bytes(prompt: Prompt) -> bytes:
    if isinstance(prompt, TokenIds):
        return b"ids " + np.array(prompt.ids, "<i8").tobytes()
    return (
        b"text " + prompt.text.encode()
        if isinstance(prompt, Text)
        else b"messages " + prompt.messages.encode()
    )
