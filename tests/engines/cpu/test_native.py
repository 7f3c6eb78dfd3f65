"""The compiled kernels: their cache, and other processors."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.plain import rounded
from exo_jupyter.protocol.arrays import Tensor
from tests.engines.cpu import driver, tiny

native = pytest.importorskip("exo_jupyter.engines.cpu.native")

COMPILING = ("compiling kernels", 0, 0)


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path / "model", *tiny.model("mixed"))


@pytest.fixture
def empty_cache(folder, tmp_path, monkeypatch):
    """An empty cache, and a compiler that answers at once with the real code."""
    driver.load(folder)
    code = native._read(native.cache_file(native.CompileTarget.current()))
    monkeypatch.setattr(native, "_compile", lambda target: code)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(folder):
    reports = []
    engine = driver.load(folder, report=lambda *report: reports.append(report))
    assert driver.error_from_reference("mixed", driver.logits([engine])) < driver.TOLERANCE
    return COMPILING in reports


def test_only_the_first_load_compiles(folder, empty_cache):
    assert [compiles(folder), compiles(folder)] == [True, False]


def test_a_damaged_cache_is_replaced(folder, empty_cache):
    compiles(folder)
    (file,) = empty_cache.rglob("*.bin")
    file.write_bytes(file.read_bytes()[:5000])
    assert [compiles(folder), compiles(folder)] == [True, False]


def test_a_cache_that_cannot_be_written_costs_only_time(folder, empty_cache, caplog):
    empty_cache.write_text("a file where the folder should be")
    assert [compiles(folder), compiles(folder)] == [True, True]
    assert "XDG_CACHE_HOME" in caplog.text


@pytest.mark.parametrize("source", ["kernels/vector.py", "records.py"])
def test_editing_any_source_outdates_the_cache(folder, empty_cache, tmp_path, monkeypatch, source):
    copy = shutil.copytree(Path(native.__file__).parent, tmp_path / "cpu")
    monkeypatch.setattr(native, "__file__", str(copy / "native.py"))
    compiles(folder)
    (copy / source).write_text("# edited")
    assert compiles(folder)


def test_a_warm_load_needs_neither_numba_nor_mlx(folder):
    driver.load(folder)
    script = """if True:
        import pathlib, sys
        from tests.engines.cpu import driver
        logits = driver.logits([driver.load(pathlib.Path(sys.argv[1]), threads=2)])
        assert driver.error_from_reference("mixed", logits) < driver.TOLERANCE
        assert not {"numba", "mlx"} & {*sys.modules}
    """
    root = str(Path(__file__).parents[3])
    subprocess.run([sys.executable, "-c", script, folder], check=True, env={**os.environ, "PYTHONPATH": root})


@pytest.fixture(params=["host", "baseline"])
def processor(request, monkeypatch):
    """On x86 the baseline has no AVX, no fused multiply-add and no float16 conversion."""
    if request.param == "baseline":
        monkeypatch.setenv("NUMBA_CPU_NAME", "generic")


def test_every_format_is_right_on_any_processor(folder, processor):
    engine = driver.load(folder)
    whole = driver.logits([engine])
    assert driver.error_from_reference("mixed", whole) < driver.TOLERANCE
    assert_array_equal(driver.logits([engine], starts=[1, 3, 6, 10, 15, 149]), whole)


@np.errstate(all="ignore")
@pytest.mark.parametrize("cache_bits", [16, 8])
@pytest.mark.parametrize("head_dim", [22, 48, 64])
def test_cached_rows_are_rounded_exactly(tmp_path, processor, cache_bits, head_dim):
    """Every float16, the midpoints between them, and their neighbours. Moving the rows changes no bit."""
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[:-1] + halves[1:]) / 2
    numbers = np.concatenate([halves, middles, np.nextafter(middles, 0), np.nextafter(middles, np.inf)])
    rows = np.resize(np.append([65519.9, 65520, 1e30], numbers), (2, 6000, head_dim)).astype(np.float32)
    engine = driver.load(
        tiny.write(tmp_path, *tiny.model("llama", head_dim=head_dim)), range(1), cache_bits=cache_bits
    )
    engine.create(0, 6000, range(6000))
    engine.write(0, 0, dict.fromkeys(["keys", "values"], Tensor.of(rows)))
    engine.evict(0, [40])
    for tensor in engine.read(0, 0).values():
        assert_array_equal(tensor.floats(), rounded(np.delete(rows, 40, axis=1), cache_bits))


def test_every_float16_is_widened_exactly(tmp_path, processor):
    config, tensors = tiny.model("llama")
    head = np.zeros((2**16, 60), np.float16)
    head[:, 0] = np.arange(2**16, dtype=np.uint16).view(np.float16)
    tensors["model.embed_tokens.weight"] = "F16", np.ones_like(head)
    results = []
    for dtype, weights in [("F16", head), ("F32", head.astype(np.float32))]:
        tiny.write(tmp_path, {**config, "vocab_size": 2**16}, tensors | {"lm_head.weight": (dtype, weights)})
        results.append(driver.logits([driver.load(tmp_path)], [0]))
    assert len(np.unique(results[1])) > 60_000
    assert_array_equal(*results)
