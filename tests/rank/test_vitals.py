"""What a rank's heartbeat says."""

from exo_jupyter.rank.runtime.vitals import Vitals


def test_passes_before_the_end_of_the_warm_up_are_never_reported():
    """A draft is timed as it loads, which would show rank 0 as the slowest of a new model."""
    vitals = Vitals()
    for is_warm in (False, True):
        for _ in range(2):
            with vitals.computing(()):
                pass
        beat = vitals.heartbeat()
        assert (beat.compute_seconds > 0, beat.wait_seconds > 0) == (is_warm, is_warm)
        vitals.rest()
