"""Keeping a model in a state that would otherwise pass before a test had acted on it."""

import asyncio
import contextlib
import threading
import time

import pytest

from exo_jupyter.cluster.deployment.supervisor import Job
from exo_jupyter.rank.llm.model_runner import ModelRunner


@contextlib.contextmanager
def launches_held():
    """Within this, the Manager of this process starts no ranks: a model stays "loading" or "restarting"."""
    start, is_free = Job.start, threading.Event()

    async def start_later(*arguments):
        while not is_free.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await start(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Job, "start", start_later)
        try:
            yield
        finally:
            is_free.set()


@contextlib.contextmanager
def steps_slowed():
    """Within this, ranks in threads take many seconds over a reply that they would end in a blink."""
    forward = ModelRunner._forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelRunner, "_forward", lambda *arguments: time.sleep(0.05) or forward(*arguments))
        yield


def started_together(model, requests):
    """A stream for each (prompt, options). None gets far before rank 0 has them all."""
    with steps_slowed():
        streams = [model.stream(prompt, **options) for prompt, options in requests]
        for stream in streams:
            stream._inner.inbox.wait(1)
    return streams
