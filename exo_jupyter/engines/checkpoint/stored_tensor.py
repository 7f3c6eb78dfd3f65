"""Reads some rows of any tensor from a checkpoint's files, and unpacks them if they are quantised."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.weight_files import FLOAT_BYTES, Stamp, TensorInfo
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.errors import RequestError

Array = NDArray[Any]

_ITEMS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "BOOL": "?", "F8_E4M3": "u1", "F8_E8M0": "u1"}
_ITEMS |= {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)}
_FP8_BLOCK = 128  # rows, and columns, that share a scale
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs, in their word
_SCALES = (".scales", ".scale", ".weight_scale", ".weight_scale_inv", "_weight_scale")


def _minifloats(exponent_bits: int, mantissa_bits: int) -> Floats:
    """The value of each code."""
    exponent, mantissa = np.divmod(np.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits)
    power = np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1)
    sizes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0**power
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_E2M1, _E4M3 = _minifloats(2, 1), _minifloats(4, 3)
_E4M3[[0x7F, 0xFF]] = np.nan
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)
# For MLX's modes but the affine one: what the codes stand for, and the scales.
_MODES = {"mxfp4": (_E2M1, _E8M0), "nvfp4": (_E2M1, _E4M3), "mxfp8": (_E4M3, _E8M0)}


class StoredTensor(NamedTuple):
    """A tensor, as it would be stored if it were not quantised. Its rows lie along its last axis."""

    shape: tuple[int, ...]
    read: Callable[[range], Array]  # [rows, shape[-1]]: float32, unless it holds plain integers


def stored_tensor(checkpoint: Checkpoint, name: str) -> StoredTensor:
    """Raises RequestError if it cannot be read as it was at the load, or is packed in an unfamiliar way."""
    return _unpacked(checkpoint, name, partial(_unchanged, checkpoint))


def stored_shape(checkpoint: Checkpoint, name: str) -> tuple[int, ...] | None:
    """`stored_tensor`'s shape, from headers alone. None if they are not here, or cannot tell."""
    try:
        return _unpacked(checkpoint, name, checkpoint.tensors.__getitem__).shape
    except (KeyError, RequestError):
        return None


def rounding_bound(sizes: Array, bits: int | None) -> Array:
    """How far a copy may be from numbers of at most these sizes, if it is quantised or else has 16 bits."""
    bound: Array = sizes * (2.2 / (2**bits - 1) if bits else 2**-8) + 1e-7  # a step, and its scale's rounding
    return bound


def plain_tensor(info: TensorInfo) -> StoredTensor:
    return StoredTensor(info.shape, partial(_values, info))


def _unpacked(checkpoint: Checkpoint, name: str, find: Callable[[str], TensorInfo]) -> StoredTensor:
    def beside(ending: str, other: str) -> TensorInfo | None:
        wanted = name.removesuffix(ending) + other
        return find(wanted) if name.endswith(ending) and wanted in checkpoint.names else None

    info = find(name)
    if info.dtype in FLOAT_BYTES:
        return plain_tensor(info)
    if (
        info.dtype == "U32"
        and (scales := beside(".weight", ".scales"))
        and not beside(".weight", ".global_scale")
    ):
        return _mlx(checkpoint.config.get("quantization") or {}, info, scales, beside(".weight", ".biases"))
    if (scales := beside(".qweight", ".scales")) and (zeros := beside(".qweight", ".qzeros")):
        return _awq(info, scales, zeros)
    if info.dtype == "F8_E4M3" and (scales := beside("", "_scale_inv")) and scales.dtype in FLOAT_BYTES:
        return _fp8(info, scales)
    if scales := beside("_blocks", "_scales"):
        return _mxfp4(info, scales)
    if scales := beside(".weight_packed", ".weight_scale"):
        return _mxfp4(info, scales) if info.dtype == "U8" else _int4(info, scales)
    if info.dtype not in _ITEMS or any(beside(".weight", each) or beside("", each) for each in _SCALES):
        raise _unfamiliar(info)
    return plain_tensor(info)


def _mlx(
    settings: dict[str, Any], words: TensorInfo, scales: TensorInfo, biases: TensorInfo | None
) -> StoredTensor:
    own = settings.get(words.name.removesuffix(".weight"))
    given = own if isinstance(own, dict) else settings
    mode, bits, group = given.get("mode", "affine"), given.get("bits") or 4, given.get("group_size") or 64
    if words.shape[-1] * 32 != scales.shape[-1] * group * bits or (mode in _MODES) == bool(biases):
        raise _unfamiliar(words)

    def read(rows: range) -> Array:
        codes = _codes(words, rows, bits)
        if biases:
            return _scaled(codes, _values(scales, rows)) + _values(biases, rows).repeat(group, 1)
        numbers, factors = _MODES[mode]
        return _scaled(numbers[codes], factors[_raw(scales, rows)])

    return StoredTensor((*words.shape[:-1], scales.shape[-1] * group), read)


def _awq(words: TensorInfo, scales: TensorInfo, zeros: TensorInfo) -> StoredTensor:
    """[inputs, outputs], with a row of scales and one of zero points for each group of inputs."""
    inputs, outputs = words.shape[0], scales.shape[1]

    def codes(info: TensorInfo, rows: range) -> Array:
        return _codes(info, rows, 4).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1, outputs).astype(np.float32)

    def read(rows: range) -> Array:
        groups, each = _groups(rows, inputs // scales.shape[0])
        return _scaled(codes(words, rows) - codes(zeros, groups)[each], _values(scales, groups)[each])

    return StoredTensor((inputs, outputs), read)


def _fp8(codes: TensorInfo, scales: TensorInfo) -> StoredTensor:
    """It has a scale for each block, or else one for each matrix."""
    height = width = _FP8_BLOCK
    if math.prod(scales.shape[-2:]) == 1:
        height, width = math.prod(codes.shape[:-1]) // math.prod(scales.shape), codes.shape[-1]

    def read(rows: range) -> Array:
        blocks, each = _groups(rows, height)
        factors = _values(scales, blocks)[each].repeat(width, 1)[:, : codes.shape[-1]]
        return _scaled(_values(codes, rows), factors)

    return StoredTensor(codes.shape, read)


def _mxfp4(codes: TensorInfo, scales: TensorInfo) -> StoredTensor:
    """A row of `codes` may hold one group of 32, or all of them."""
    each = math.prod(codes.shape[:-1]) // math.prod(scales.shape[:-1])

    def read(rows: range) -> Array:
        numbers = _E2M1[_codes(codes, range(rows.start * each, rows.stop * each), 4)]
        return _scaled(numbers.reshape(len(rows), -1), _E8M0[_raw(scales, rows)])

    return StoredTensor((*scales.shape[:-1], scales.shape[-1] * 32), read)


def _int4(words: TensorInfo, scales: TensorInfo) -> StoredTensor:
    def read(rows: range) -> Array:
        return _scaled(_codes(words, rows, 4).astype(np.float32) - 8, _values(scales, rows))

    return StoredTensor((words.shape[0], words.shape[1] * 8), read)


def _groups(rows: range, size: int) -> tuple[range, Array]:
    """The groups of `size` rows that these lie in, and each row's index among them."""
    groups = range(rows.start // size, -(-rows.stop // size))
    return groups, np.array(rows) // size - groups.start


def _scaled(numbers: Array, scales: Array) -> Array:
    """Each of a row's scales is for an equal run of its numbers."""
    grouped: Array = numbers.reshape(*scales.shape, -1) * scales[..., None]
    return grouped.reshape(numbers.shape)


def _codes(info: TensorInfo, rows: range, bits: int) -> Array:
    """Numbers of up to 8 bits, which are packed end to end from the lowest bit on."""
    data = _raw(info, rows).view(np.uint8)
    runs = np.zeros((data.size // bits, 8), np.uint8)  # `bits` bytes hold eight codes
    runs[:, :bits] = data.reshape(-1, bits)
    shifted = runs.view("<u8") >> np.arange(0, 8 * bits, bits, dtype=np.uint64)
    codes: Array = shifted.astype(np.uint8) & np.uint8(2**bits - 1)
    return codes.reshape(len(rows), -1)


def _values(info: TensorInfo, rows: range) -> Array:
    raw = _raw(info, rows)
    match info.dtype:
        case "BF16":
            return (raw.astype(np.uint32) << 16).view(np.float32)
        case "F16":
            return raw.astype(np.float32)
        case "F8_E4M3" | "F8_E8M0":
            numbers: Floats = (_E4M3 if info.dtype == "F8_E4M3" else _E8M0)[raw]
            return numbers
    return raw


def _raw(info: TensorInfo, rows: range) -> Array:
    item, width = np.dtype(_ITEMS[info.dtype]), math.prod(info.shape[-1:])
    size = width * item.itemsize
    with info.file.open("rb", buffering=0) as file:
        data = os.pread(file.fileno(), len(rows) * size, info.offset + rows.start * size)
    return np.frombuffer(data, item).reshape(len(rows), width)


def _unchanged(checkpoint: Checkpoint, name: str) -> TensorInfo:
    file = checkpoint.file_of(name)
    if file in checkpoint.files and file.exists() and Stamp.of(file).has_contents_of(checkpoint.stamps[file]):
        return checkpoint.tensors[name]
    raise RequestError(
        f"The tensor {name} is read from {file}, which has changed or gone since the model was loaded. "
        "Load the model again."
    )


def _unfamiliar(info: TensorInfo) -> RequestError:
    return RequestError(
        f"The tensor {info.name} is stored as {info.dtype}, in a format that model.weights does not unpack. "
        f"Read its codes from {info.file} with safetensors, or load the model that it was made from."
    )
