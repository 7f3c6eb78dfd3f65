"""Saves a cache to a file and restores it. It passes through this process one layer at a time."""

import json
import tempfile
import warnings
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
import numpy as np

from exo_jupyter.client.rpc.model_proxy import ModelProxy
from exo_jupyter.client.tensor_file import TensorReader, TensorWriter, opened
from exo_jupyter.client.user_files import PathLike, located
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.atomic_write import replacing
from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.llm.interventions import EditSpec, Found, unit_of
from exo_jupyter.protocol.llm.kv_cache import (
    MAX_READ_BYTES,
    Examined,
    Export,
    Import,
    ReadLayer,
    RowEdits,
    WriteLayer,
)
from exo_jupyter.protocol.llm.requests import Finished, Outlined, Work
from exo_jupyter.protocol.messages.client import Response
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.status import ModelInfo

_FORMAT, _VERSION = "exo-jupyter-kv-cache", "2"
_REMEDY = "model.prefill(cache.tokens) makes them anew."
_BY_HEAD = "rows_by_head"  # a feature, and the tensor that says which heads hold each row
_ADAPTER = "adapter"  # a feature, and the key of its digest in the metadata
_EDITS = "edits."  # begins the names of the tensors of edits


class _Overtaken(Exception):
    """A change that had begun before the save has reached the cache in the middle of it."""


class _SavedEdit(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An edit that made some of the rows, in the file's metadata. A hook's code is never stored."""

    kind: Literal["Steer", "Patch", "Ablate", "Project", "Clamp", "Noise", "Mask", "Hook"]
    layer: int
    site: Site
    heads: tuple[int, ...] | None  # or neurons, or experts
    digest: bytes = b""  # of a hook
    amount: float = 0.0  # as in EditSpec
    seed: Annotated[int, msgspec.Meta(ge=0)] = 0


def save(remote: ModelProxy, cache: int, path: PathLike) -> None:
    """Write a cache to `path`. The caller holds off new changes; for one on its way, this starts again."""
    model, outline = remote.info(), remote.outline()
    origin = {"model": model.source, "revision": model.revision or "", "model_type": model.model_type}
    metadata = {"format": _FORMAT, "version": _VERSION} | origin | _identity(outline)
    try:
        place = located(path)
        while True:
            with (
                suppress(_Overtaken),
                replacing(place) as file,
                tempfile.TemporaryFile(dir=place.parent) as spool,
            ):
                writer = TensorWriter(spool)
                contents = _add_contents(writer, remote, cache, len(outline.layers))
                writer.finish(file, metadata | contents)
                return
    except (OSError, ValueError) as error:
        raise RequestError(
            f"The cache cannot be saved as {path} ({cause_of(error)}). Choose another path."
        ) from None


def restore(remote: ModelProxy, cache: int, path: PathLike) -> None:
    model, outline = remote.settled(), remote.outline()
    with opened(path, "cache", _FORMAT, ("1", _VERSION)) as reader:
        _check_features(reader, path)
        _check_identity(reader, outline, model, path)
        adapter = _own_adapter(reader, remote.settled(), path)
        names = _layer_names(reader, len(outline.layers))
        tokens, positions = _sequence(reader)
        missed = _missed_windows(reader, outline, len(tokens), path)
        logits = reader.read("logits") if "logits" in reader.entries else None
        edits, heads = tuple(_read_edits(reader)), _read_heads(reader)
        remote.ask(Import(cache, tokens, positions, logits, edits, heads=heads, adapter=adapter), Finished)
        for layer in range(len(outline.layers)):
            tensors = {name: reader.read(f"layers.{layer}.{name}") for name in names[layer]}
            if sum(tensor.data.nbytes for tensor in tensors.values()) > MAX_READ_BYTES:
                raise ValueError(f"layer {layer} is larger than any that can be saved")
            if layer in missed:
                rows = len(positions) - bisect_left(positions, len(tokens) - missed[layer])
                tensors = {name: _last_rows(tensor, rows) for name, tensor in tensors.items()}
            remote.ask(WriteLayer(cache, layer, tensors), Finished)
    if missed:
        warnings.warn(
            f"{path} was saved by an earlier exo-jupyter, which did not apply this model's sliding window. "
            f"Its rows after the first {min(missed.values()):,} are wrong: {_REMEDY}",
            stacklevel=3,
        )
    elif reader.metadata["version"] == "1" and not outline.right_in_v1:  # it does not name its engine
        warnings.warn(
            f"{path} was saved by an earlier exo-jupyter, which misread the settings of some models like "
            f"this one. Its rows may be wrong: {_REMEDY}",
            stacklevel=3,
        )


def found_by(remote: ModelProxy, work: Work) -> tuple[list[Found], Examined]:
    found: dict[tuple[str, int], Found] = {}

    def keep(part: Response) -> None:
        if isinstance(part, Found):
            found[part.name, part.layer] = part

    state = remote.ask(work, Examined, keep)
    return list(found.values()), state


def _add_contents(writer: TensorWriter, remote: ModelProxy, cache: int, n_layers: int) -> dict[str, str]:
    """Add the cache's tensors, and return the metadata that goes with them."""
    parts: list[Response] = []  # after the loss of a rank, some come twice
    state = remote.ask(Export(cache, held_only=True), Examined, parts.append)
    writer.add("tokens", Tensor.of(np.array(state.tokens, np.int32)))
    writer.add("positions", Tensor.of(np.array(state.positions, np.int32)))
    for name, tensor in {each.name: each.values for each in parts if isinstance(each, Found)}.items():
        writer.add(name, tensor)
    for layer in range(n_layers):
        found, now = found_by(remote, ReadLayer(cache, layer))
        if now.revision != state.revision:
            raise _Overtaken
        for each in found:
            writer.add(f"layers.{layer}.{each.name}", each.values)
    metadata = _write_edits(writer, next(each.edits for each in parts if isinstance(each, RowEdits)))
    if state.heads:
        writer.add(_BY_HEAD, state.heads)
    if adapter := remote.adapter(state.adapter):
        metadata |= {_ADAPTER: adapter.digest, "adapter_source": adapter.source}
    features = {_BY_HEAD: state.heads, _ADAPTER: adapter}
    return metadata | {"requires": json.dumps([name for name, is_used in features.items() if is_used])}


def _identity(outline: Outlined) -> dict[str, str]:
    return {
        "settings": json.dumps(outline.settings),
        "all_weights": " ".join(layer.digest for layer in outline.layers),
    }


def _check_features(reader: TensorReader, path: PathLike) -> None:
    """Refuse a file of a later release that lists something which would give wrong numbers if passed over."""
    required = msgspec.json.decode(reader.metadata.get("requires", "[]"), type=list[str])
    if features := [feature for feature in required if feature not in (_BY_HEAD, _ADAPTER)]:
        raise RequestError(
            f"{path} needs what this exo-jupyter lacks: {', '.join(features)[:200]}. Upgrade exo-jupyter."
        )


def _differences(metadata: dict[str, str], outline: Outlined) -> Iterator[str]:
    if metadata["version"] == "1":
        yield from ["settings"] * (metadata.get("settings") != outline.settings_v1)
    else:
        saved = msgspec.json.decode(metadata.get("settings", ""), type=dict[str, str])
        if names := [name for name, digest in outline.settings.items() if saved.get(name, digest) != digest]:
            yield f"settings ({', '.join(names)})"
    if "all_weights" in metadata:
        is_same = metadata["all_weights"] == _identity(outline)["all_weights"]
    else:
        sampled = zip(*(layer.sampled for layer in outline.layers), strict=True)
        is_same = metadata.get("weights", "") in map(" ".join, sampled)
    yield from ["weights"] * (not is_same)


def _missed_windows(reader: TensorReader, outline: Outlined, length: int, path: PathLike) -> dict[int, int]:
    """By layer, the windows that a file of version 1 ran past, on an engine that did not apply them."""
    missed, windows = {}, reader.metadata.get("windows", "").split()
    for index, (layer, saved) in enumerate(zip(outline.layers, windows, strict=False)):
        then, now = (min(window or length, length) for window in (int(saved), layer.facts.window))
        if then < now:
            raise RequestError(
                f"{path} was computed with a sliding window of {then:,} in layer {index}, and lacks rows "
                "that this model attends to. Prefill its text again."
            )
        if now < then:
            missed[index] = now
    return missed


def _last_rows(tensor: Tensor, count: int) -> Tensor:
    if len(tensor.shape) != 3 or tensor.shape[1] < count:
        raise ValueError("a layer has too few rows")
    kept = tensor.raw()[:, tensor.shape[1] - count :]
    return Tensor(tensor.dtype, kept.shape, memoryview(kept.tobytes()))


def _check_identity(reader: TensorReader, outline: Outlined, model: ModelInfo, path: PathLike) -> None:
    metadata = reader.metadata
    if differing := list(_differences(metadata, outline)):
        revision = f" at {metadata['revision'][:12]}" if metadata.get("revision") else ""
        raise RequestError(
            f"{path} is a cache of another model: its {' and '.join(differing)} differ from those of "
            f"{model.source}. Load {metadata.get('model', '')[:1000]}{revision} to restore it."
        )


def _own_adapter(reader: TensorReader, model: ModelInfo, path: PathLike) -> str:
    """The name that this model has for the adapter which made a file's rows; "" if its base did."""
    digest = reader.metadata.get(_ADAPTER)
    if (_ADAPTER in reader.metadata.get("requires", "")) != bool(digest):
        raise ValueError("its record of an adapter is incomplete")
    names = [each.name for each in model.adapters if each.digest == digest]
    if digest and not names:
        source = reader.metadata.get("adapter_source", "")[:1000]
        raise RequestError(
            f"{path} was made with the adapter {source}, and {model.name!r} has none with the same weights. "
            f"Load the model with adapters={{'NAME': {source!r}}}, as it was then, to restore it."
        )
    return names[0] if names else ""


def _layer_names(reader: TensorReader, n_layers: int) -> dict[int, list[str]]:
    names: dict[int, list[str]] = defaultdict(list)
    for full in reader.entries.keys() - {"tokens", "positions", "all_tokens", "logits", _BY_HEAD}:
        match full.split(".", 2):
            case "layers", number, name if number.isdecimal() and int(number) < n_layers:
                names[int(number)].append(name)
            case _ if not full.startswith(_EDITS):
                raise ValueError(f"it has the stray tensor {full[:100]!r}")
    return names


def _sequence(reader: TensorReader) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A file's tokens, and the positions among them that are held."""
    arrays = [
        reader.read(name).raw() for name in ("all_tokens", "positions", "tokens") if name in reader.entries
    ]
    if len(arrays) < 3 or any(array.ndim != 1 or array.dtype != np.int32 for array in arrays):
        raise ValueError("its tokens or positions are missing")
    everything, positions, tokens = arrays
    ordered = (np.diff([-1, *positions.tolist(), len(everything)]) > 0).all()
    if not (len(everything) and ordered and np.array_equal(everything[positions], tokens)):
        raise ValueError("its tokens and positions do not agree")
    return tuple(everything.tolist()), tuple(positions.tolist())


def _read_heads(reader: TensorReader) -> Tensor | None:
    heads = reader.read(_BY_HEAD) if _BY_HEAD in reader.entries else None
    if (_BY_HEAD in reader.metadata.get("requires", "")) != bool(heads and heads.dtype == "uint8"):
        raise ValueError(f"its tensor {_BY_HEAD!r} is missing or malformed")
    return heads


def _write_edits(writer: TensorWriter, edits: Sequence[EditSpec]) -> dict[str, str]:
    """Add the edits' tensors, and return their metadata. A cache without edits has neither."""
    described = []
    for index, edit in enumerate(edits):
        writer.add(f"{_EDITS}{index}.positions", Tensor.of(np.array(edit.positions, np.int32)))
        if edit.values:
            writer.add(f"{_EDITS}{index}.values", edit.values)
        if edit.keys:
            writer.add(f"{_EDITS}{index}.keys", Tensor.of(np.array(edit.keys, np.int32)))
        assert edit.kind != "Read"  # it makes no rows
        described.append(
            _SavedEdit(edit.kind, edit.layer, edit.site, edit.units, edit.digest, edit.amount, edit.seed)
        )
    return {"edits": msgspec.json.encode(described).decode()} if edits else {}


def _read_edits(reader: TensorReader) -> Iterator[EditSpec]:
    """A file's edits, or ValueError if they are damaged. Whether they fit the model is for rank 0 to say."""
    try:
        described = msgspec.json.decode(reader.metadata.get("edits", "[]"), type=list[_SavedEdit])
    except msgspec.DecodeError:
        raise ValueError("its list of edits cannot be read") from None
    unread = {name for name in reader.entries if name.startswith(_EDITS)}

    def tensor(name: str, dtype: str, axes: tuple[int, ...]) -> Tensor:
        found = reader.read(name) if name in unread else None
        if not (found and found.dtype == dtype and len(found.shape) in axes and found.data.nbytes):
            raise ValueError(f"its tensor {name!r} is missing or malformed")
        unread.remove(name)
        return found

    for index, each in enumerate(described):
        if each.site == "attention" or each.heads == () or (each.heads and not unit_of(each.site)):
            raise ValueError(f"its edit {index} is of a place that cannot be edited")
        positions = tuple(tensor(f"{_EDITS}{index}.positions", "int32", (1,)).raw().tolist())
        if each.kind in (("Project", "Clamp") if each.site == "scores" else ("Mask",)):
            raise ValueError(f"its edit {index} does not go with its site")
        has_values = each.kind in ("Steer", "Patch", "Project", "Clamp")
        values = tensor(f"{_EDITS}{index}.values", "float32", (2, 3)) if has_values else None
        keys = (
            tuple(tensor(f"{_EDITS}{index}.keys", "int32", (1,)).raw().tolist())
            if each.kind == "Mask"
            else None
        )
        place = each.layer, each.site, positions, each.heads
        yield EditSpec(
            each.kind, *place, values, digest=each.digest, amount=each.amount, seed=each.seed, keys=keys
        )
    if unread:
        raise ValueError(f"it has the stray tensor {min(unread)[:100]!r}")
