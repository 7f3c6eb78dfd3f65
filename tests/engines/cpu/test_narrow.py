"""Whole models with bfloat16 and 8-bit activations, on this processor and on one with BF16 and VNNI."""

import platform

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.engines.cpu import driver, tiny
from tests.engines.cpu.test_quantised import TOKENS, converted, mixed, plain, stock_logits
from tests.support.engines import surveyed

# isort: split
from exo_jupyter.engines.cpu.storage import FloatFormat, Storage
from exo_jupyter.engines.cpu.target import CompileTarget
from tests.engines.cpu import processors

STARTS = [1, 3, 6, 10, 15, 21, 28]


@pytest.fixture(params=["host", pytest.param("emulated", marks=pytest.mark.slow)])
def target(request, monkeypatch):
    if request.param == "emulated":
        if platform.machine() != "x86_64":
            pytest.skip("x86's tiles are run on x86")
        emulated = processors.Emulated(**vars(processors.TARGETS["AVX-512 VNNI BF16"]))
        monkeypatch.setattr(CompileTarget, "current", lambda: emulated)
        monkeypatch.setattr("exo_jupyter.engines.cpu.kernels.tile.tile_source", processors.plain_source)
    return CompileTarget.current()


@pytest.mark.parametrize("variant", ["tied", "gpt2", "mixed"])
def test_bfloat16_stays_near_transformers_whatever_the_chunks(tmp_path, target, variant):
    folder = tiny.write(tmp_path, *tiny.model(variant))
    whole = driver.logits([driver.load(folder, dtype="bfloat16")])
    error = driver.error_from_reference(variant, whole)
    assert error < 0.1
    if variant == "tied":  # stored in bfloat16, so only the activations can be rounded
        assert (error > driver.TOLERANCE) == target.narrows(Storage(FloatFormat.BF16))
        assert driver.error_from_reference(variant, driver.logits([driver.load(folder, dtype="auto")])) < 1e-4
    split = driver.pipeline(folder, [2], threads=3, dtype="bfloat16")
    assert_array_equal(driver.logits(split, starts=STARTS), whole)


def test_quantised_weights_take_8_bit_activations_unless_the_dtype_is_float32(tmp_path, target):
    folder = converted(plain(tmp_path, "mixed"), quant_predicate=mixed)
    exact, fast = (driver.logits([driver.load(folder, dtype=each)], TOKENS) for each in ("float32", "auto"))
    stock = stock_logits(folder)
    assert np.abs(exact - stock).max() < 1e-3
    assert np.abs(fast - stock).mean() < 0.03
    assert np.array_equal(fast, exact) != target.narrows(Storage(FloatFormat.BF16, 4, 64))
    split = driver.pipeline(folder, [2], threads=3, dtype="auto")
    assert_array_equal(driver.logits(split, TOKENS, starts=STARTS), fast)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e-38, 1e18])
@pytest.mark.parametrize("options", [{"bits": 4}, {"bits": 8}, {}], ids=str)
def test_narrowing_neither_hides_nor_makes_a_nan(tmp_path, target, options, value):
    residuals = np.full((2, 128), value, np.float32)
    residuals[1], residuals[1, 70] = 1, value
    folder = tiny.write(tmp_path, *tiny.model("llama", hidden_size=128, num_attention_heads=4))
    finite = np.isfinite(driver.load(folder, range(3, 4), dtype="bfloat16", **options).unembed(residuals))
    assert (finite == np.isfinite(value)).all()


def test_bfloat16_halves_float32_weights_as_the_plan_expects(tmp_path):
    folder = plain(tmp_path, "float32")
    wide, narrow = (driver.load(folder, dtype=dtype).weight_bytes for dtype in ("auto", "bfloat16"))
    planned = surveyed(folder, "bfloat16").engines["cpu"].weight_scale
    assert narrow / wide == pytest.approx(planned, rel=0.01)
    assert planned < 0.51
