"""Tells frozen and stalled ranks from slow ones. Time is counted in ticks, so sleep is left out."""

from dataclasses import dataclass
from typing import Literal

from exo_jupyter.protocol.messages.rank import Heartbeat
from exo_jupyter.protocol.timeouts import timeouts

_SHOWN_AFTER_SECONDS = 10


@dataclass(frozen=True)
class Verdict:
    """Why a job has ended, and which rank is to blame."""

    rank: int | None
    what: str  # completes "Rank 1 ..."
    kind: Literal["ended", "killed", "host lost", "stalled", "unheard", "other"] = "other"


class Watchdog:
    """Follows the heartbeats of one job's ranks, and names the rank that is silent, stuck or cut off."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.tick_seconds, self._silence = timeouts().heartbeat, timeouts().silence
        self._since_newcomer = 0.0
        self.beats: dict[int, Heartbeat] = {}  # by rank, from its first sign of life
        self._silent: dict[int, float] = {}  # seconds
        self._stuck: dict[int, float] = {}
        self._all_waiting = 0.0

    def hear(self, rank: int, beat: Heartbeat | None = None) -> None:
        if rank not in self.beats:
            self._since_newcomer = 0.0
        before = self.beats.setdefault(rank, Heartbeat())
        self._silent[rank] = 0.0
        if beat:
            self.beats[rank] = beat
            if beat.progress != before.progress:
                self._stuck[rank] = self._all_waiting = 0.0

    def stalled_seconds(self, rank: int, step_timeout: float) -> float:
        stuck = self._stuck.get(rank, 0.0)
        return stuck if stuck >= min(_SHOWN_AFTER_SECONDS, step_timeout / 2) else 0.0

    def tick(self, step_timeout: float) -> Verdict | None:
        """Let `tick_seconds` pass. Returns why the job must end, if it must."""
        tick, silence = self.tick_seconds, self._silence
        for rank, beat in self.beats.items():
            self._silent[rank] += tick
            self._stuck[rank] = self._stuck.get(rank, 0.0) + tick if beat.busy else 0.0
        beats = self.beats.values()
        waiting = any(beat.expecting for beat in beats) and not any(beat.busy for beat in beats)
        self._all_waiting = self._all_waiting + tick if waiting else 0.0

        self._since_newcomer += tick
        if 0 < len(self.beats) < self._size and self._since_newcomer > silence + 2 * tick:
            late = min(set(range(self._size)) - self.beats.keys())
            return Verdict(late, f"has not started {silence:g} s after the others: it is frozen or cut off")
        for rank, silent in sorted(self._silent.items(), key=lambda item: -item[1]):
            if silent > silence:
                return Verdict(rank, f"has sent no heartbeat for {silence:g} s: it is frozen or cut off")
        # A rank that has fallen silent is not known to be stuck, and will be named soon.
        if any(silent > 4 * tick for silent in self._silent.values()):
            return None
        for rank, beat in self.beats.items():
            if beat.unheard_seconds > silence:
                what = f"has heard nothing for {silence:g} s from rank {beat.unheard_rank}"
                return Verdict(rank, what, "unheard")
        for rank, stuck in self._stuck.items():
            if stuck > step_timeout + tick:
                what = (
                    f"stalled: one step took over {step_timeout:g} s. If that is normal, raise step_timeout"
                )
                return Verdict(rank, what, "stalled")
        if self._all_waiting > max(step_timeout, 2 * silence):
            return Verdict(None, "stopped delivering messages between the ranks")
        return None
