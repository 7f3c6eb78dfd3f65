"""Quantised checkpoints as other tools write them, made with NumPy from each format's definition.

Each packer takes a matrix's name and shape, draws random codes and scales, and returns the tensors to store
and the float32 matrix that they stand for.
"""

import json

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_TYPES = {"float32": "F32", "float16": "F16", "float64": "F64", "int32": "I32", "uint8": "U8", "int8": "I8"}
_TYPES |= {"uint32": "U32", "int64": "I64"}


def save(folder, config, tensors):
    """A tensor is an array, or a pair of safetensors' name for its type and an array of its bytes."""
    header, data = {}, bytearray()
    for name, tensor in tensors.items():
        dtype, array = tensor if isinstance(tensor, tuple) else (_TYPES[tensor.dtype.name], tensor)
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def awq(random, name, shape, group=32):
    """AutoAWQ's GEMM layout: (code - zero) * scale, with eight outputs to a word, the even ones first."""
    outputs, inputs = shape
    codes, zeros = (random.integers(0, 16, (rows, outputs)) for rows in (inputs, inputs // group))
    scales = _short_scales(random, zeros.shape).astype(np.float16)
    order = np.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    stored = {"qweight": _words(codes[:, order]), "qzeros": _words(zeros[:, order]), "scales": scales}
    return _beside(name, stored), ((codes - zeros.repeat(group, 0)) * scales.repeat(group, 0)).T


def int4(random, name, shape, group=32):
    """compressed-tensors' pack-quantized: signed codes, stored with 8 added, and eight inputs to a word."""
    codes, scales = random.integers(-8, 8, shape), _short_scales(random, (shape[0], shape[1] // group))
    stored = {"weight_packed": _words(codes + 8), "weight_scale": scales, "weight_shape": np.array(shape)}
    return _beside(name, stored), codes * scales.repeat(group, 1)


def block_fp8(random, name, shape, block=128):
    """DeepSeek's: E4M3 codes, times a float for each block of rows and columns."""
    codes, values = _e4m3(random, shape)
    scales = _short_scales(random, [-(-size // block) for size in shape])
    return {name: codes, f"{name}_scale_inv": scales}, values * _spread(scales, (block, block), shape)


def whole_fp8(random, name, shape):
    """One scale for a matrix, or for each in a stack of experts."""
    codes, values = _e4m3(random, shape)
    scale = _short_scales(random, (shape[0], 1, 1) if len(shape) == 3 else ())
    return {name: codes, f"{name}_scale_inv": scale}, values * scale


def mxfp8(random, name, shape, rows=1, scales="weight_scale_inv"):
    """E4M3 codes, times a power of two for each 32 inputs of `rows` outputs."""
    codes, values = _e4m3(random, shape)
    exponents, powers = _e8m0(random, (-(-shape[0] // rows), shape[1] // 32))
    stored = {"weight": codes, scales: ("F8_E8M0", exponents)}
    return _beside(name, stored), values * _spread(powers, (rows, 32), shape)


def mxfp4(random, name, shape, packed="weight_packed", scales="weight_scale"):
    """E2M1 codes, two to a byte with the first in its low half, times a power of two for each 32 inputs."""
    codes = random.integers(0, 16, shape, np.uint8)
    exponents, powers = _e8m0(random, (*shape[:-1], shape[-1] // 32))
    stored = {packed: codes[..., ::2] | codes[..., 1::2] << 4, scales: exponents}
    return _beside(name, stored), E2M1[codes] * powers.repeat(32, -1)


def _beside(name, stored):
    return {name.removesuffix("weight") + part: tensor for part, tensor in stored.items()}


def _words(codes):
    shifted = codes.reshape(len(codes), -1, 8).astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)
    return shifted.sum(-1, dtype=np.uint32).view(np.int32)


def _short_scales(random, shape):
    """With so few digits that their products are exact in 16 bits, and any difference is a fault."""
    return np.asarray(random.integers(2, 8, shape) / 256, np.float32)


def _e4m3(random, shape):
    sign, exponent, mantissa = (random.integers(0, stop, shape) for stop in (2, 11, 8))
    sizes = np.where(exponent, (1 + mantissa / 8) * 2.0 ** (exponent - 7), mantissa / 8 * 2.0**-6)
    return ("F8_E4M3", (sign << 7 | exponent << 3 | mantissa).astype(np.uint8)), (1 - 2 * sign) * sizes


def _e8m0(random, shape):
    exponents = random.integers(120, 124, shape)
    return exponents.astype(np.uint8), 2.0 ** (exponents - 127)


def _spread(scales, block, shape):
    return scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
