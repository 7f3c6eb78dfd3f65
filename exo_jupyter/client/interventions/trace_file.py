"""Saves a trace as one safetensors file, and reads it back. docs/reproducing.md describes the format."""

import json
import tempfile
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from exo_jupyter.client.facade import inner
from exo_jupyter.client.interventions.captures import Arrays
from exo_jupyter.client.interventions.gradients import Gradients
from exo_jupyter.client.interventions.trace_contents import TraceContents
from exo_jupyter.client.record import Recording
from exo_jupyter.client.tensor_file import TensorWriter, opened
from exo_jupyter.client.user_files import PathLike, located
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.atomic_write import replacing
from exo_jupyter.protocol.errors import RequestError, cause_of
from exo_jupyter.protocol.llm.requests import Tracing
from exo_jupyter.protocol.model_spec import PAIR_SITES, SITES, Site

_FORMAT, _VERSION = "exo-jupyter-trace", "1"
_GRADIENTS = "gradients."
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Description(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    """All of a trace that is no array of its own."""

    pieces: tuple[str, ...]
    fragments: dict[int, bytes]
    layers: tuple[_Count, ...]
    n_layers: _Count
    unserved: dict[Site, dict[int, str]]
    adapter: str
    edit_count: _Count
    is_edited: bool
    reads: dict[str, list[_Count] | None]  # by name, the layers of one that has several


def write(path: PathLike, trace: TraceContents) -> None:
    try:
        place = located(path)
        with replacing(place) as file, tempfile.TemporaryFile(dir=place.parent) as spool:
            writer = TensorWriter(spool)
            for name, array in _tensors(trace):
                writer.add(name, Tensor.of(array))
            metric = {"metric": repr(trace.gradients.metric)} if trace.gradients else {}
            writer.finish(file, {"format": _FORMAT, "version": _VERSION} | metric)
    except (OSError, ValueError) as error:
        raise RequestError(
            f"The trace cannot be saved as {path} ({cause_of(error)}). Choose another path."
        ) from None


def read(path: PathLike) -> TraceContents:
    with opened(path, "trace", _FORMAT, [_VERSION]) as reader:
        tensors = {name: reader.read(name).raw().copy() for name in reader.entries}
        return _contents(tensors, reader.metadata.get("metric"))


def _tensors(trace: TraceContents) -> Iterator[tuple[str, NDArray[Any]]]:
    header = trace.header
    description = _Description(
        pieces=header.pieces,
        fragments=header.fragments,
        layers=header.layers,
        n_layers=header.n_layers,
        unserved=header.unserved,
        adapter=header.adapter,
        edit_count=trace.edit_count,
        is_edited=header.is_edited,
        reads={name: list(read) if isinstance(read, dict) else None for name, read in trace.reads.items()},
    )
    # As tensors, since a header has a limit that a long prompt or an edit's array would pass.
    yield "description", np.frombuffer(msgspec.json.encode(description), np.uint8)
    yield "record", np.frombuffer(json.dumps(trace.recording.record()).encode(), np.uint8)
    yield "tokens", np.array(header.tokens, np.int32)
    yield "positions", np.array(header.positions, np.int32)
    for prefix, arrays in ("", trace.arrays), (_GRADIENTS, inner(trace.gradients) if trace.gradients else {}):
        for site, by_layer in arrays.items():
            yield from ((f"{prefix}{site}.{layer}", array) for layer, array in by_layer.items())
    for number, read in enumerate(trace.reads.values()):
        if isinstance(read, dict):
            yield from ((f"reads.{number}.{layer}", array) for layer, array in read.items())
        else:
            yield f"reads.{number}", read


def _contents(unread: dict[str, NDArray[Any]], metric: str | None) -> TraceContents:
    """Raises ValueError if the tensors are not those of a trace."""

    def take(name: str, dtype: str | None = None) -> NDArray[Any]:
        array = unread.pop(name, None)
        if array is None or not array.ndim or (dtype and (array.dtype.name, array.ndim) != (dtype, 1)):
            raise ValueError(f"its tensor {name!r} is missing or malformed")
        return array

    told = msgspec.json.decode(take("description", "uint8").tobytes(), type=_Description)
    record = msgspec.json.decode(take("record", "uint8").tobytes(), type=dict[str, Any])
    tokens, positions = (tuple(take(name, "int32").tolist()) for name in ("tokens", "positions"))
    if len(tokens) != len(told.pieces) or not all(0 <= at < len(tokens) for at in positions):
        raise ValueError("its tokens, pieces and positions do not agree")
    header = Tracing(
        tokens=tokens,
        positions=positions,
        **{name: value for name, value in msgspec.structs.asdict(told).items() if hasattr(Tracing, name)},
    )
    reads = {
        name: take(f"reads.{number}") if layers is None else {n: take(f"reads.{number}.{n}") for n in layers}
        for number, (name, layers) in enumerate(told.reads.items())
    }
    gradients = None
    if metric is not None:
        by_capture = {name: take(name) for name in list(unread) if name.startswith(_GRADIENTS)}
        gradients = Gradients(float(metric), _by_site(by_capture, _GRADIENTS, header), header)
    arrays = _by_site(unread, "", header)
    return TraceContents(header, arrays, reads, told.edit_count, Recording.of(record), None, gradients)


def _by_site(tensors: dict[str, NDArray[Any]], prefix: str, header: Tracing) -> Arrays:
    arrays: Arrays = {}
    for name, array in tensors.items():
        site, _, layer = name.removeprefix(prefix).partition(".")
        if not (site in SITES and layer.isdecimal() and int(layer) < header.n_layers):
            raise ValueError(f"it has the stray tensor {name[:100]!r}")
        rows, length = len(header.positions), len(header.tokens)
        fits = array.shape[1:] == (rows, length) if site in PAIR_SITES else array.shape[:1] == (rows,)
        if not (fits and array.ndim in (2, 3) and array.dtype == np.float32):
            raise ValueError(f"its tensor {name!r} is malformed")
        arrays.setdefault(site, {})[int(layer)] = array
    return arrays
