import gc
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.engines.base import Segment
from exo_jupyter.protocol.arrays import Boundary, Tensor
from exo_jupyter.protocol.errors import RequestError
from tests.engines.cpu import driver, tiny
from tests.support.processes import eventually

TOKENS = tiny.TOKENS[:9]


@pytest.fixture
def folder(tmp_path):
    return tiny.write(tmp_path, *tiny.model("llama"))


def hidden(array, dtype=None):
    return Boundary((Tensor.of(array, dtype),))


def test_only_the_wanted_rows_become_logits(folder):
    engine = driver.load(folder)
    none, some = engine.forward([Segment(1, 0, TOKENS), Segment(2, 0, TOKENS, [2, 8])])
    assert (none.shape, some.dtype) == ((0, 37), np.float32)
    assert_array_equal(some, driver.logits([engine], TOKENS)[[2, 8]])
    assert engine.forward([]) == []


def test_a_boundary_is_float32_and_outlives_later_steps(folder):
    engine = driver.load(folder, range(2))
    (tensor,) = engine.forward([Segment(1, 0, TOKENS[:1])])[0].tensors
    before = tensor.floats()
    engine.forward([Segment(2, 0, TOKENS[1:2])])
    assert (tensor.dtype, tensor.shape) == ("float32", (1, 1, 60))
    assert_array_equal(tensor.floats(), before)


def test_a_boundary_may_have_any_float_type(folder):
    engine = driver.load(folder, range(2, 4))
    state = (np.random.default_rng(0).integers(-64, 64, (1, 9, 60)) / 32).astype(np.float32)
    bfloat16 = (state.view(np.uint32) >> 16).astype(np.uint16)
    inputs = [hidden(state), hidden(state.astype(np.float16)), hidden(bfloat16, "bfloat16")]
    exact, *others = engine.forward([Segment(n, 0, TOKENS, [8], each) for n, each in enumerate(inputs)])
    assert exact.std() > 0.1
    assert_array_equal(others, [exact, exact])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (Segment(2, 0, [1, 37]), "Token id 37"),
        (Segment(2, 0, [-1]), "Token id -1"),
        (Segment(2, 0, []), "at least one token"),
        (Segment(2, 5, [1]), "holds 0 tokens"),
        (Segment(2, 0, [1], [1]), "outside a segment"),
    ],
)
def test_a_bad_segment_fails_alone(folder, bad, message):
    engine = driver.load(folder)
    error, good = engine.forward([bad, Segment(1, 0, TOKENS, range(9))])
    assert isinstance(error, RequestError)
    assert message in str(error)
    assert_array_equal(good, driver.logits([engine], TOKENS))


@pytest.mark.parametrize("state", [None, hidden(np.zeros((1, 8, 60))), hidden(np.zeros((1, 9, 64)))])
def test_a_boundary_of_the_wrong_shape_is_refused(folder, state):
    (error,) = driver.load(folder, range(2, 4)).forward([Segment(1, 0, TOKENS, [0], state)])
    assert isinstance(error, RequestError)


def test_nans_stay_in_their_own_sequence_and_step(folder):
    engine = driver.load(folder, range(2, 4))
    state = np.random.default_rng(0).standard_normal((1, 9, 60))
    good, bad = Segment(1, 0, TOKENS, [8], hidden(state)), Segment(2, 0, TOKENS, [8], hidden(state * np.nan))
    (before,) = engine.forward([good])
    poisoned, beside = engine.forward([bad, good])
    (after,) = engine.forward([good])
    assert np.isnan(poisoned).all()
    assert np.isfinite(before).all()
    assert_array_equal([beside, after], [before, before])


def test_freeing_releases_one_cache(folder):
    engine = driver.load(folder)
    engine.forward([Segment(1, 0, TOKENS), Segment(2, 0, TOKENS)])
    both = engine.cache_bytes()
    engine.free(1)
    engine.free(1)
    assert engine.cache_bytes() == both / 2 > 0
    gone, kept = engine.forward([Segment(1, 9, [1]), Segment(2, 9, [1])])
    assert isinstance(gone, RequestError)
    assert isinstance(kept, np.ndarray)


def test_a_sliding_window_bounds_the_cache(tmp_path):
    engine = driver.load(tiny.write(tmp_path, *tiny.model("mistral-window")))
    sizes = []
    for start in range(0, 3000, 10):
        driver.step([engine], [(0, start, tiny.TOKENS[:10])])
        sizes.append(engine.cache_bytes())
    assert max(sizes) <= 2 * sizes[0]


def test_far_more_threads_than_cores_give_the_same_bits(folder):
    starts = range(100, 150)
    expected = driver.logits([driver.load(folder)], starts=starts)
    assert_array_equal(driver.logits([driver.load(folder, threads=48)], starts=starts), expected)


def test_helper_threads_go_to_sleep_when_no_step_follows(folder):
    before = set(threading.enumerate())
    engine = driver.load(folder, threads=2)
    driver.logits([engine])
    (helper,) = set(threading.enumerate()) - before
    if not hasattr(time, "pthread_getcpuclockid"):
        pytest.skip("A thread's processor time cannot be read here.")
    clock = time.pthread_getcpuclockid(helper.ident)

    def is_asleep():
        used = time.clock_gettime_ns(clock)
        time.sleep(0.2)
        return time.clock_gettime_ns(clock) == used

    eventually(is_asleep)


def test_helper_threads_number_one_fewer_than_asked_and_end_with_the_engine(folder):
    before = set(threading.enumerate())
    engine = driver.load(folder, threads=3)
    driver.logits([engine])
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 2
    del engine
    gc.collect()
    for helper in helpers:
        helper.join(30)
        assert not helper.is_alive()
