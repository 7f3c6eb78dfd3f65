"""A cache on disk. It passes through this process one layer at a time."""

import json
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np

from exo_jupyter.client.files import PathLike, cause_of, file_size, located
from exo_jupyter.client.inside import saved_edits
from exo_jupyter.client.inside.tensor_file import TensorReader, TensorWriter
from exo_jupyter.client.remote import Remote
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.caches import (
    MAX_READ_BYTES,
    Examined,
    Export,
    Import,
    ReadLayer,
    RowEdits,
    WriteLayer,
)
from exo_jupyter.protocol.calls import Response
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.probes import Found
from exo_jupyter.protocol.replacing import replacing
from exo_jupyter.protocol.requests import Finished, Outline, Outlined, Work
from exo_jupyter.protocol.status import ModelInfo

_FORMAT, _VERSION = "exo-jupyter-kv-cache", "2"


def save(remote: Remote, cache: int, model: ModelInfo, path: PathLike) -> None:
    outline = remote.ask(Outline(), Outlined)
    try:
        place = located(path)
        with replacing(place) as file, tempfile.TemporaryFile(dir=place.parent) as spool:
            writer = TensorWriter(spool)
            edits = _add_contents(writer, remote, cache, len(outline.layers))
            origin = {"model": model.source, "revision": model.revision or "", "model_type": model.model_type}
            writer.finish(
                file, {"format": _FORMAT, "version": _VERSION} | origin | edits | _identity(outline)
            )
    except (OSError, ValueError) as error:
        raise RequestError(
            f"The cache cannot be saved as {path} ({cause_of(error)}). Choose another path."
        ) from None


def restore(remote: Remote, cache: int, model: ModelInfo, path: PathLike) -> None:
    outline = remote.ask(Outline(), Outlined)
    with _opened(path) as reader:
        reader.verify()
        _check_identity(reader, outline, model, path)
        names = _layer_names(reader, len(outline.layers))
        logits = reader.read("logits") if "logits" in reader.entries else None
        remote.ask(Import(cache, *_sequence(reader), logits, tuple(saved_edits.read(reader))), Finished)
        for layer in range(len(outline.layers)):
            tensors = {name: reader.read(f"layers.{layer}.{name}") for name in names[layer]}
            if sum(tensor.data.nbytes for tensor in tensors.values()) > MAX_READ_BYTES:
                raise ValueError(f"layer {layer} is larger than any that can be saved")
            remote.ask(WriteLayer(cache, layer, tensors), Finished)
    if reader.metadata["version"] == "1":  # it does not say which engine made it, or with which edits
        warnings.warn(
            f"{path} was saved by an earlier exo-jupyter, which kept no edits, and misread some models' "
            "settings. Its rows may be wrong: model.prefill(cache.tokens) makes them anew.",
            stacklevel=3,
        )


def found_by(remote: Remote, work: Work) -> tuple[list[Found], Examined]:
    found: dict[tuple[str, int], Found] = {}

    def keep(part: Response) -> None:
        if isinstance(part, Found):
            found[part.name, part.layer] = part

    state = remote.ask(work, Examined, keep)
    return list(found.values()), state


def _add_contents(writer: TensorWriter, remote: Remote, cache: int, n_layers: int) -> dict[str, str]:
    """Returns the metadata of its edits."""
    parts: list[Response] = []  # after the loss of a rank, some come twice
    state = remote.ask(Export(cache), Examined, parts.append)
    writer.add("tokens", Tensor.of(np.array(state.tokens, np.int32)))
    writer.add("positions", Tensor.of(np.array(state.positions, np.int32)))
    for name, tensor in {each.name: each.values for each in parts if isinstance(each, Found)}.items():
        writer.add(name, tensor)
    for layer in range(n_layers):
        found, now = found_by(remote, ReadLayer(cache, layer))
        if now.revision != state.revision:
            raise RequestError(
                "The cache changed while it was being saved, so nothing was written. Try again."
            )
        for each in found:
            writer.add(f"layers.{layer}.{each.name}", each.values)
    return saved_edits.write(writer, next(each.edits for each in parts if isinstance(each, RowEdits)))


def _identity(outline: Outlined) -> dict[str, str]:
    return {
        "settings": json.dumps(outline.settings),
        "weights": " ".join(layer.fingerprint for layer in outline.layers),
    }


@contextmanager
def _opened(path: PathLike) -> Iterator[TensorReader]:
    try:
        size = file_size(place := located(path))
        with place.open("rb") as file:
            reader = TensorReader(file, size)
            if reader.metadata.get("format") != _FORMAT:
                raise RequestError(f"{path} is a safetensors file, but was not written by cache.save().")
            if (version := reader.metadata.get("version", "")) not in ("1", _VERSION):
                raise RequestError(
                    f"{path} has version {version[:20]} of the format, and this exo-jupyter reads up to "
                    f"{_VERSION}. Upgrade exo-jupyter."
                )
            yield reader
    except OSError as error:
        raise RequestError(f"The cache {path} cannot be read ({cause_of(error)}).") from None
    except ValueError as error:
        raise RequestError(
            f"The cache {path} is damaged: {error}. Use another copy, or make it again."
        ) from None


def _differences(metadata: dict[str, str], outline: Outlined) -> Iterator[str]:
    if metadata["version"] == "1":
        weights = " ".join(layer.fingerprint_v1 for layer in outline.layers)
        yield from ["settings"] * (metadata.get("settings") != outline.settings_v1)
    else:
        weights = _identity(outline)["weights"]
        saved = msgspec.json.decode(metadata.get("settings", ""), type=dict[str, str])
        if names := [name for name, digest in outline.settings.items() if saved.get(name, digest) != digest]:
            yield f"settings ({', '.join(names)})"
    yield from ["weights"] * (metadata.get("weights") != weights)


def _check_windows(reader: TensorReader, outline: Outlined, path: PathLike) -> None:
    """A file of version 1 may come from an engine that passed over a window."""
    saved = zip(outline.layers, reader.metadata.get("windows", "").split(), strict=False)
    missed = [
        layer.facts.window or int(window) for layer, window in saved if str(layer.facts.window) != window
    ]
    if missed and len(_sequence(reader)[0]) > min(missed):
        raise RequestError(
            f"{path} was computed without this model's sliding window, so its rows after the first "
            f"{min(missed):,} are wrong. Prefill its text again."
        )


def _check_identity(reader: TensorReader, outline: Outlined, model: ModelInfo, path: PathLike) -> None:
    metadata = reader.metadata
    differing = list(_differences(metadata, outline))
    if differing:
        revision = f" at {metadata['revision'][:12]}" if metadata.get("revision") else ""
        raise RequestError(
            f"{path} is a cache of another model: its {' and '.join(differing)} differ from those of "
            f"{model.source}. Load {metadata.get('model', '')[:1000]}{revision} to restore it."
        )
    _check_windows(reader, outline, path)


def _layer_names(reader: TensorReader, n_layers: int) -> dict[int, list[str]]:
    names: dict[int, list[str]] = defaultdict(list)
    for full in reader.entries.keys() - {"tokens", "positions", "all_tokens", "logits"}:
        match full.split(".", 2):
            case "layers", number, name if number.isdecimal() and int(number) < n_layers:
                names[int(number)].append(name)
            case _ if not full.startswith(saved_edits.PREFIX):
                raise ValueError(f"it has the stray tensor {full[:100]!r}")
    return names


def _sequence(reader: TensorReader) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """All tokens, and the positions that are held."""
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
