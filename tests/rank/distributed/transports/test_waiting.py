"""How a rank of a pipeline waits for its next step, on a simulated clock."""

import time
from types import SimpleNamespace

import pytest

from exo_jupyter.rank.distributed.transports import base
from tests.support.memory_transport import MemoryTransport

POLL, WAKING = 1e-5, 1e-4  # seconds


@pytest.fixture
def wait_for(monkeypatch):
    """Waits for a message that comes after some seconds. Gives how late it was seen, and the time awake."""
    transport, clock = MemoryTransport.group(2, "pipeline")[0], SimpleNamespace(now=0.0, due=0.0, awake=0.0)

    def poll(peer):
        clock.now, clock.awake = clock.now + POLL, clock.awake + POLL
        return bytearray() if clock.now >= clock.due else None

    def sleep(seconds):
        clock.now += seconds + WAKING

    def wait(seconds):
        began, clock.due, clock.awake = clock.now, clock.now + seconds, 0.0
        while transport.wait(1, clock.now - began) is None:
            pass
        return clock.now - clock.due, clock.awake

    transport.poll, transport._sleep, transport._close = poll, sleep, lambda: None
    monkeypatch.setattr(base, "time", SimpleNamespace(**vars(time) | {"perf_counter": lambda: clock.now}))
    monkeypatch.setattr(base.os, "sched_yield", lambda: None)
    yield wait
    transport.close()


def test_a_step_that_is_on_time_is_seen_at_once_even_after_a_command_between(wait_for):
    assert wait_for(0.02)[0] > POLL
    for seconds in (0.021, 0.02, 0.0195):
        wait_for(0.0)
        assert wait_for(seconds)[0] <= POLL


def test_a_rank_whose_step_does_not_come_goes_back_to_sleep(wait_for):
    wait_for(1.0)
    assert wait_for(60.0)[1] < 0.02
