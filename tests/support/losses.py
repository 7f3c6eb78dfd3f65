"""Killing a model's rank, and waiting for what follows. "restarting" may pass between two looks at it."""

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
