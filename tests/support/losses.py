"""Killing a model's rank, and following its relaunch, which may be over between two looks at its status."""

import os
import signal

from exo_jupyter.client.facade import inner
from tests.support.processes import eventually


def kill_rank(model, rank=0):
    """Returns once the Manager has noticed, and counted a restart."""
    before = inner(model).info()
    os.kill(before.ranks[rank].pid, signal.SIGKILL)
    eventually(lambda: inner(model).info().restarts > before.restarts)


def lose_rank(model, rank=0):
    """Returns once the model is ready again."""
    kill_rank(model, rank)
    eventually(lambda: model.status == "ready", 120)


def kill_in_next_call(monkeypatch, owner, method, pid):
    """For ranks in threads, so that the loss meets a request under way, which must need that rank."""
    original, victims = getattr(owner, method), iter([pid])

    def deadly(*arguments):
        for victim in victims:
            os.kill(victim, signal.SIGKILL)
        return original(*arguments)

    monkeypatch.setattr(owner, method, deadly)
