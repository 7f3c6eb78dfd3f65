"""The latest speeds of each model and width, so that they can be measured apart and shown together."""

import json
from pathlib import Path

from benchmarks.peers.folders import place
from benchmarks.peers.programs import PEERS

PHASES = ("prefill", "decoding")

Speeds = dict[str, list[float]]  # by program, the tokens a second in each phase


def record(source: str, bits: int, speeds: Speeds, method: str) -> None:
    _file(source, bits).write_text(json.dumps([speeds, method]))


def recorded(source: str, bits: int) -> tuple[Speeds, str]:
    """With the words for how they were measured. Both are empty before the first run."""
    file = _file(source, bits)
    return tuple(json.loads(file.read_text())) if file.exists() else ({}, "")


def faster_peer(speeds: Speeds, phase: str) -> str:
    return max(PEERS, key=lambda name: speeds[name][PHASES.index(phase)])


def faster_phases(source: str, bits: int, name: str) -> list[str]:
    """The phases in which the peer `name` last beat the other."""
    speeds, _ = recorded(source, bits)
    return [phase for phase in PHASES if speeds and faster_peer(speeds, phase) == name]


def _file(source: str, bits: int) -> Path:
    return place(source, f"speeds-{bits}.json")
