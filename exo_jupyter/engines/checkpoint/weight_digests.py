"""A digest of every weight, layer by layer. It is computed at a model's first load, and kept on disk.

It follows from the values alone: not from the split, the engine, the files that hold them, or a wider type.
"""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import layer_of, name_in_layer
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, OnProgress, Stamp, TensorInfo
from exo_jupyter.engines.checkpoint.weight_map import beyond, ends
from exo_jupyter.protocol.atomic_write import write_whole
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.files import own_cache

_CHUNK = 2**18  # values that are read at a time. The digests depend on it
_MOST_THREADS = 8
_REPORT_SECONDS = 0.5
_LEAST_KEPT_BYTES = 2**20  # less is read faster than a record is written
_CLOCK_NS = 2 * 10**9  # some file systems cannot tell apart two writes that are closer than this

_Tensors = list[tuple[str, TensorInfo]]  # each tensor with its role


def layer_digests(checkpoint: Checkpoint, layers: range, is_last: bool, report: OnProgress) -> list[str]:
    """A digest for each layer. The first layer's covers the embedding, and the last one's the head.

    Call it once the engine has loaded: it raises LoadError if a file has changed since its header was read.
    """
    groups = _groups(checkpoint, layers, is_last)
    records = [_Record(checkpoint, group) for group in groups]
    kept = [record.read() for record in records]
    unknown = {info for group, known in zip(groups, kept, strict=True) if not known for _, info in group}
    try:
        computed = _tensor_digests(unknown, report)
    finally:  # a file that was cut short meanwhile is the cause of any error
        _check_unchanged(checkpoint, {info.file for group in groups for _, info in group})
    return [
        known or record.keep(_digest(sorted(f"{role} {computed[info]}" for role, info in group)))
        for group, record, known in zip(groups, records, kept, strict=True)
    ]


def _groups(checkpoint: Checkpoint, layers: range, is_last: bool) -> list[_Tensors]:
    """Each layer's tensors, by their names within it: libraries differ only in the rest of the name."""
    roles: dict[int, list[tuple[str, str]]] = {layer: [] for layer in layers}
    for name in checkpoint.names:
        if (layer := layer_of(name)) is not None and layer in roles:
            roles[layer].append((name_in_layer(name), name))
    first, last = ends(checkpoint.names, checkpoint.description.tied)
    if 0 in layers:
        roles[0] += (("first", name) for name in first)
    if layers and is_last:
        roles[layers[-1]] += (("last", name) for name in [*last, *beyond(checkpoint, layers.stop)])
    tensors = checkpoint.tensors
    return [
        [(role, checkpoint.require(name)) for role, name in each if name in tensors]
        for each in roles.values()
    ]


class _Record:
    """One layer's digest on disk. It holds for as long as its files have the stamps that it names."""

    def __init__(self, checkpoint: Checkpoint, group: _Tensors) -> None:
        stamps = {file: checkpoint.stamps[file] for file in sorted({info.file for _, info in group})}
        tensors = sorted(f"{role} {info.name}" for role, info in group)
        self._path = own_cache() / "weight-digests-v1" / _digest([*map(os.path.realpath, stamps), *tensors])
        self._state = _digest(map(repr, stamps.values()))
        is_settled = all(checkpoint.read_at - stamp.changed > _CLOCK_NS for stamp in stamps.values())
        self._is_wanted = is_settled and sum(info.nbytes for _, info in group) >= _LEAST_KEPT_BYTES

    def read(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            digest, seal = self._path.read_text().split()
            if seal == _digest([self._state, digest]):
                return digest
        return None

    def keep(self, digest: str) -> str:
        if self._is_wanted:
            with contextlib.suppress(OSError):  # a read-only cache
                write_whole(self._path, f"{digest} {_digest([self._state, digest])}".encode())
        return digest


def _check_unchanged(checkpoint: Checkpoint, files: Iterable[Path]) -> None:
    for file in files:
        with contextlib.suppress(OSError):
            if Stamp.of(file).has_contents_of(checkpoint.stamps[file]):
                continue
        raise LoadError(f"{file} changed while it was being loaded. Load it again once it has been written.")


def _tensor_digests(infos: Iterable[TensorInfo], report: OnProgress) -> dict[TensorInfo, str]:
    """Digest tensors in threads. A report tells the watchdog of progress, so none comes without any."""
    done = dict.fromkeys(infos, 0)
    total, told = sum(info.nbytes for info in done), 0
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        futures = {info: pool.submit(_tensor_digest, info, done.__setitem__) for info in done}
        while wait(futures.values(), _REPORT_SECONDS).not_done:
            if (count := sum(done.values())) > told:
                report("digesting the weights, which is done once", told := count, total)
    return {info: future.result() for info, future in futures.items()}


def _tensor_digest(info: TensorInfo, note_done: Callable[[TensorInfo, int], None]) -> str:
    digest, step = hashlib.sha256(repr(info.shape).encode()), _CHUNK * FLOAT_BYTES.get(info.dtype, 4)
    with info.file.open("rb", buffering=0) as file:
        for start in range(0, info.nbytes, step):
            data = os.pread(file.fileno(), min(step, info.nbytes - start), info.offset + start)
            dtype, narrowed = _narrowest(info.dtype, data)
            digest.update(dtype.encode())
            digest.update(narrowed)
            note_done(info, start + len(data))
    return digest.hexdigest()


def _narrowest(dtype: str, data: bytes) -> tuple[str, bytes]:
    """The same values in the first of BF16, F16 and F32 that holds them exactly."""
    if dtype in ("F16", "F32"):
        values = np.frombuffer(data, f"<f{FLOAT_BYTES[dtype]}")
        parts = values[:64], values  # the first few nearly always decide
        if not any((_bits(part) & 0xFFFF).any() for part in parts):
            return "BF16", (_bits(values) >> 16).astype("<u2").tobytes()
        with np.errstate(all="ignore"):
            if dtype == "F32" and all(np.array_equal(part.astype("<f2"), part) for part in parts):
                return "F16", values.astype("<f2").tobytes()
    return dtype, data


def _bits(values: NDArray[Any]) -> NDArray[np.uint32]:
    return values.astype(np.float32, copy=False).view(np.uint32)


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:32]
