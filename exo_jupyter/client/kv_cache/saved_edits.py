"""The edits that made a cache's rows, as tensors and metadata of its file. A hook's code is never stored."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec
import numpy as np

from exo_jupyter.client.kv_cache.tensor_file import TensorReader, TensorWriter
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.model_spec import Site

PREFIX = "edits."  # of their tensors' names


class _Described(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    kind: Literal["Steer", "Patch", "Ablate", "Hook"]
    layer: int
    site: Site
    heads: tuple[int, ...] | None
    digest: bytes = b""  # of a hook


def write(writer: TensorWriter, edits: Sequence[EditSpec]) -> dict[str, str]:
    """Add the edits' tensors, and return their metadata. A cache without edits has neither."""
    for index, edit in enumerate(edits):
        writer.add(f"{PREFIX}{index}.positions", Tensor.of(np.array(edit.positions, np.int32)))
        if edit.values:
            writer.add(f"{PREFIX}{index}.values", edit.values)
    described = [_Described(edit.kind, edit.layer, edit.site, edit.heads, edit.digest) for edit in edits]
    return {"edits": msgspec.json.encode(described).decode()} if edits else {}


def read(reader: TensorReader) -> Iterator[EditSpec]:
    """A file's edits, or ValueError if they are damaged. Whether they fit the model is for rank 0 to say."""
    try:
        described = msgspec.json.decode(reader.metadata.get("edits", "[]"), type=list[_Described])
    except msgspec.DecodeError:
        raise ValueError("its list of edits cannot be read") from None
    unread = {name for name in reader.entries if name.startswith(PREFIX)}

    def tensor(name: str, dtype: str, axes: tuple[int, ...]) -> Tensor:
        found = reader.read(name) if name in unread else None
        if not (found and found.dtype == dtype and len(found.shape) in axes and found.data.nbytes):
            raise ValueError(f"its tensor {name!r} is missing or malformed")
        unread.remove(name)
        return found

    for index, each in enumerate(described):
        if each.site == "attention" or each.heads == () or (each.heads and each.site != "heads"):
            raise ValueError(f"its edit {index} is of a place that cannot be edited")
        positions = tuple(tensor(f"{PREFIX}{index}.positions", "int32", (1,)).raw().tolist())
        has_values = each.kind in ("Steer", "Patch")
        values = tensor(f"{PREFIX}{index}.values", "float32", (2, 3)) if has_values else None
        yield EditSpec(each.kind, each.layer, each.site, positions, each.heads, values, digest=each.digest)
    if unread:
        raise ValueError(f"it has the stray tensor {min(unread)[:100]!r}")
