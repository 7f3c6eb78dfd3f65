"""What `doctor` found."""

from typing import Literal

from exo_jupyter.protocol.wire import Message, Record


class Check(Record, frozen=True):
    subject: str  # a host's address; for a link, the two with " ↔ " between them
    name: str  # "ssh" or "Slurm", "Python", "versions", "MPI", "engine", "memory", "disk", "network", "link"
    outcome: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""  # for every warning and failure


class Diagnosis(Message, frozen=True):
    checks: tuple[Check, ...]
