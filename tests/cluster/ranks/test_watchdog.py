from exo_jupyter.cluster.ranks.watchdog import Watchdog
from exo_jupyter.protocol.messages.rank import Heartbeat
from tests.support.processes import shorten_timeouts


def watch(seconds, beats, step_timeout=30, watchdog=None):
    """`beats(t)` gives each rank's heartbeat, or None for silence. Returns the first verdict and its time."""
    watchdog = watchdog or Watchdog(2)
    for tick in range(int(seconds / watchdog.tick_seconds)):
        for rank, beat in enumerate(beats(tick * watchdog.tick_seconds)):
            if beat:
                watchdog.hear(rank, beat)
        if verdict := watchdog.tick(step_timeout):
            return verdict, tick * watchdog.tick_seconds
    return None, None


def test_idle_and_slow_ranks_are_left_alone():
    assert watch(1000, lambda t: [Heartbeat(), Heartbeat()]) == (None, None)
    assert watch(
        1000, lambda t: [Heartbeat(expecting=True), Heartbeat(progress=int(t // 29), busy=True)]
    ) == (
        None,
        None,
    )


def test_a_silent_rank_is_named_even_if_it_was_busy():
    verdict, when = watch(
        60, lambda t: [Heartbeat(), Heartbeat(busy=True) if t < 1 else None], step_timeout=5
    )
    assert (verdict.rank, "for 10 s: it is frozen" in verdict.what) == (1, True)
    assert 10 <= when <= 12


def test_a_stuck_rank_is_shown_and_then_ended():
    def beats(t):
        return [Heartbeat(expecting=True), Heartbeat(progress=5, busy=True)]

    watchdog = Watchdog(2)
    assert watch(20, beats, watchdog=watchdog) == (None, None)
    assert [watchdog.stalled_seconds(rank, 30) for rank in (0, 1)] == [0, 20]
    verdict, _ = watch(12, beats, watchdog=watchdog)
    assert (verdict.rank, "step_timeout" in verdict.what) == (1, True)


def test_a_step_that_no_rank_has_is_given_up():
    verdict, _ = watch(60, lambda t: [Heartbeat(progress=3, expecting=True), Heartbeat(progress=2)])
    assert verdict.rank is None


def test_a_rank_that_never_starts_is_named_once_another_has():
    verdict, when = watch(60, lambda t: [Heartbeat() if t >= 30 else None, None])
    assert (verdict.rank, 40 <= when <= 42) == (1, True)


def test_a_broken_link_between_two_living_ranks_is_named():
    verdict, _ = watch(60, lambda t: [Heartbeat(), Heartbeat(unheard_seconds=t)])
    assert (verdict.rank, verdict.kind) == (1, "unheard")


def test_a_scaled_time_out_is_the_one_that_is_kept_and_stated(monkeypatch):
    shorten_timeouts(monkeypatch)
    verdict, when = watch(60, lambda t: [Heartbeat(), None if t else Heartbeat()])
    assert ("no heartbeat for 5 s" in verdict.what, when) == (True, 5)
