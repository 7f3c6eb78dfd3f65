"""The matrix kernel of every kind of processor, in every storage and shape, against NumPy in float64."""

import itertools
import platform

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.engines.cpu.records import KernelStep, Kind, Operation, address, aligned_zeros, packed
from exo_jupyter.engines.cpu.storage import FloatFormat, Storage

pytest.importorskip("llvmlite", reason="the cpu engine is installed only on Linux")

import llvmlite.binding as llvm

from exo_jupyter.engines.cpu.kernels.tile import tile_shapes, tile_source
from exo_jupyter.engines.cpu.native import Kernels
from exo_jupyter.engines.cpu.thread_pool import Run, ThreadPool
from tests.engines.cpu.processors import TARGETS, real_machine, run_tiles

ROWS, OUTPUTS, DEPTH = 6, 64, 256
PLAIN = [
    *map(Storage, FloatFormat),
    *(
        Storage(kind, bits, group)
        for bits in (4, 8)
        for kind, group in zip(FloatFormat, (32, 64, 128), strict=True)
    ),
]


def to_bfloat(values):
    """The nearest number with 8 significant bits, and of two the even one."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(np.float32)


def held(values, kind):
    """Floats as they are stored, and what those stand for."""
    if kind is FloatFormat.BF16:
        return (to_bfloat(values).view(np.uint32) >> 16).astype(np.uint16), to_bfloat(values)
    stored = values.astype(np.float16 if kind is FloatFormat.F16 else np.float32)
    return stored, stored


def matrix(storage, random):
    """Its panels, and [outputs, depth]. The first outputs have only the least or the greatest level."""
    if storage.bits:
        levels = random.integers(0, 2**storage.bits, (OUTPUTS, DEPTH // storage.group, storage.group))
        levels[0], levels[1] = 0, 2**storage.bits - 1
        stored, terms = held(
            random.normal(size=(*levels.shape[:2], 2)) / [2**storage.bits, 2], storage.format
        )
        shifted = levels.reshape(*levels.shape[:2], -1, 32 // storage.bits) << np.arange(0, 32, storage.bits)
        lines = np.concatenate([stored.view(np.uint32), shifted.sum(-1).astype(np.uint32)], -1)
        weights = levels * terms[..., :1].astype(float) + terms[..., 1:]
    else:
        stored, weights = held(random.normal(size=(OUTPUTS, DEPTH)), storage.format)
        lines = stored.view(np.uint32) if storage.narrow else stored
    return lines.reshape(OUTPUTS // 16, 16, -1).transpose(0, 2, 1), weights.reshape(OUTPUTS, DEPTH)


def as_read(inputs, storage):
    """What rounding should make of the inputs."""
    if not storage.bits:
        return to_bfloat(inputs) if storage.narrow else inputs
    size = min(storage.group, {4: 64, 8: 32}[storage.bits]) if storage.narrow else storage.group
    groups, most = inputs.reshape(ROWS, -1, size), np.float32(127 if storage.narrow else 32767)
    peaks = np.abs(groups).max(-1, keepdims=True)
    return (np.rint(groups * (most / peaks)).astype(float) * peaks / most).reshape(ROWS, DEPTH)


@pytest.fixture(scope="module")
def rounded():
    """Rounds as the engine does, by code that is the same for all processors."""
    pool, geometry = ThreadPool(Kernels(lambda *_: None), 1), aligned_zeros(64)

    def run(inputs, storage):
        table = np.hstack([inputs, np.zeros_like(inputs)])
        operation = Operation(Kind.ROUND, 0, DEPTH, DEPTH, stored=storage.code)
        Run(
            pool, packed([operation]), KernelStep(address(table), *table.shape, address(geometry)), None
        ).finish()
        return table[:, DEPTH:]

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name == "AVX-512")) for name in TARGETS]
)
def test_every_tile_is_right_and_its_shape_changes_no_bit(name, rounded, tmp_path):
    target, random = TARGETS[name], np.random.default_rng(0)
    if not target.is_arm and platform.machine() != "x86_64":
        pytest.skip("x86's tiles are run on x86")
    inputs = random.normal(size=(ROWS, DEPTH)).astype(np.float32)
    inputs[0], inputs[1], inputs[2, ::50] = 1, -1, 40  # the largest sums that there can be, and outliers
    memory, calls, checks = bytearray(), [], []

    def place(array):
        memory.extend(array.tobytes())
        return len(memory) - array.nbytes

    for storage in [*PLAIN, *(each._replace(narrow=True) for each in PLAIN if target.narrows(each))]:
        panels, weights = matrix(storage, random)
        first, source = place(panels), place(rounded(inputs, storage) if storage.rounds else inputs)
        results = []
        for rows, width in tile_shapes(target, storage):
            results.append((output := place(np.full((ROWS, OUTPUTS), np.nan, np.float32)), rows, 16 * width))
            outputs, read = ([output], 4 * OUTPUTS, 64), ([first], panels[0].nbytes, panels.shape[1])
            calls.append((rows, width, storage.code, *outputs, [source], 4 * DEPTH, *read, [first], 64, 0))
        checks.append((storage, results, as_read(inputs, storage).astype(float) @ weights.T))

    after = run_tiles(target, calls, np.frombuffer(memory, np.float32), tmp_path)
    for storage, results, expected in checks:
        found = [
            after[at // 4 :][: ROWS * OUTPUTS].reshape(ROWS, -1)[:rows, :width] for at, rows, width in results
        ]
        for each in found:
            assert_allclose(each, expected[: len(each), : each.shape[1]], 1e-5, 2e-4, err_msg=str(storage))
        for a, b in itertools.pairwise(found):
            common = np.s_[: min(len(a), len(b)), : min(a.shape[1], b.shape[1])]
            assert_array_equal(a[common], b[common], err_msg=str(storage))


@pytest.mark.parametrize(
    ("name", "instructions"),
    [
        ("AVX-VNNI", ["{vex}\tvpdpbusd"]),
        pytest.param("AVX-512", ["vpmaddubsw", "zmm"], marks=pytest.mark.exhaustive),
        pytest.param("AVX-512 VNNI BF16", ["vpdpbusd", "vdpbf16ps", "zmm"], marks=pytest.mark.exhaustive),
        pytest.param("ARM dotprod BF16", ["sdot", "bfdot"], marks=pytest.mark.exhaustive),
    ],
)
def test_tiles_compile_to_the_processors_own_instructions(name, instructions):
    assembly = real_machine(TARGETS[name]).emit_assembly(llvm.parse_assembly(tile_source(TARGETS[name])))
    assert [each for each in instructions if each not in assembly] == []


def test_bfloat16_is_rounded_to_the_nearest_and_keeps_what_is_not_finite(rounded):
    ties = 1 + np.arange(DEPTH - 4) / 256
    nan = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(
        np.float32
    )  # adding to their bits would lose them
    inputs = np.concatenate([ties, [np.inf, -np.inf], [0, 0]]).astype(np.float32)[None]
    inputs[0, -2:] = nan
    bits = rounded(inputs, Storage(FloatFormat.BF16, narrow=True))[0, : DEPTH // 2].view(np.uint16)
    with np.errstate(invalid="ignore"):
        assert_array_equal((bits.astype(np.uint32) << 16).view(np.float32), to_bfloat(inputs[0]))
