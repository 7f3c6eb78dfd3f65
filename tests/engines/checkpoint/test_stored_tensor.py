"""Any rows of a stored tensor are those that its codes stand for."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance import checkpoints
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stored_tensor import stored_tensor
from exo_jupyter.protocol.errors import RequestError
from tests.engines import packing

NAME = "model.layers.0.mlp.up_proj.weight"


def checkpoint_with(folder, tensors, **settings):
    config, _ = checkpoints.llama()
    return Checkpoint(packing.save(folder, config | settings, tensors))


def assert_reads(checkpoint, name, expected):
    shape, read = stored_tensor(checkpoint, name)
    assert shape == expected.shape
    rows = expected.reshape(-1, shape[-1])
    for span in range(len(rows)), range(5, 6), range(31, 131):
        assert_array_equal(read(span), rows[span.start : span.stop].astype(np.float32), strict=True)


def gpt_oss_blocks(random, name, shape):
    stored, values = packing.mxfp4(random, "experts", shape, "_blocks", "_scales")
    return stored | {"experts_blocks": stored["experts_blocks"].reshape(*shape[:-1], -1, 16)}, values


@pytest.mark.parametrize(
    ("pack", "shape"),
    [
        (packing.awq, (192, 160)),
        (packing.int4, (160, 192)),
        (packing.block_fp8, (160, 192)),
        (packing.whole_fp8, (160, 192)),
        (packing.whole_fp8, (3, 48, 64)),
        (packing.mxfp4, (160, 192)),
        (gpt_oss_blocks, (3, 48, 64)),
    ],
)
def test_other_tools_formats(tmp_path, pack, shape):
    stored, values = pack(np.random.default_rng(0), NAME, shape)
    expected = values.T if pack is packing.awq else values  # it stores [inputs, outputs]
    assert_reads(checkpoint_with(tmp_path, stored), next(iter(stored)), expected)


@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": bits, "group_size": 32} for bits in (2, 3, 4, 5, 6, 8)),
        {"bits": 4, "group_size": 32, "mode": "mxfp4"},
        {"bits": 4, "group_size": 16, "mode": "nvfp4"},
        {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_own", [False, True])
def test_mlxs_formats(tmp_path, settings, is_own):
    module = NAME.removesuffix(".weight")
    parts = mx.quantize(mx.random.normal((3, 48, 64), key=mx.random.key(0)), **settings)
    names = (f"{module}.{part}" for part in ("weight", "scales", "biases"))
    stated = {"bits": 4, "group_size": 64, module: settings} if is_own else settings
    checkpoint = checkpoint_with(
        tmp_path, dict(zip(names, map(np.array, parts), strict=False)), quantization=stated
    )
    shape, read = stored_tensor(checkpoint, NAME)
    expected = np.array(mx.dequantize(*parts, dtype=mx.float32, **settings))
    assert shape == expected.shape
    np.testing.assert_allclose(read(range(31, 131)), expected.reshape(-1, 64)[31:131], atol=1e-6)


@pytest.mark.parametrize(
    "pack", [packing.mxfp8, partial(packing.mxfp8, rows=32, scales="scale")], ids=["by row", "by block"]
)
def test_codes_that_it_cannot_unpack_are_not_passed_off_as_weights(tmp_path, pack):
    stored, _ = pack(np.random.default_rng(0), NAME, (64, 64))
    with pytest.raises(RequestError, match=r"in a format that model\.weights does not unpack"):
        stored_tensor(checkpoint_with(tmp_path, stored), NAME)
