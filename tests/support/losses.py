"""Killing a model's rank, and following its relaunch, which may be over between two looks at its status."""

import os
import signal

from exo_jupyter.client.facade import inner
from exo_jupyter.rank.llm.model_runner import ModelRunner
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


def kill_in_next_step(monkeypatch, model):
    """Kill rank 0, which gives the answers, while it owes one. It must be in a thread."""
    forward, victims = ModelRunner._forward, iter([model.ranks[0].pid])

    def deadly(*arguments):
        for pid in victims:
            os.kill(pid, signal.SIGKILL)
        return forward(*arguments)

    monkeypatch.setattr(ModelRunner, "_forward", deadly)
