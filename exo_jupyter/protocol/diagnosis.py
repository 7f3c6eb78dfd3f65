"""What `doctor` found."""

from typing import Literal

from exo_jupyter.protocol.wire import Message, Record


class Check(Record, frozen=True):
    subject: str  # a host's address, or "ranks"; for a link or a split, the hosts' with " ↔ " between them
    name: str  # such as "ssh", "versions", "engine", "link", "transport" or "self-test"
    outcome: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""  # for every warning and failure


class Diagnosis(Message, frozen=True):
    checks: tuple[Check, ...]
