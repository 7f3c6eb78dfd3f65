"""Two ranks of a tensor split. Each has a process, since an engine may take its library for its own."""

import multiprocessing
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pytest

from exo_jupyter.conformance.driver import or_skip, shard_of, survey_of
from exo_jupyter.conformance.models import LAYERS
from exo_jupyter.engines.base import PreparedSum, Segment, TensorShare
from exo_jupyter.protocol.arrays import Floats
from exo_jupyter.protocol.model_spec import Portion

_PATIENCE = 200  # seconds, for a rank that makes an all-reduce which the other never does


class PipePeers:
    """An engine's `Peers`."""

    size = 2

    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank, self._pipe = rank, pipe

    def all_reduce(self, values: Floats) -> None:
        if self.rank:
            self._pipe.send(values)
            values[...] = self._pipe.recv()
        else:
            values += self._pipe.recv()
            self._pipe.send(values)

    def prepare(self, shape: tuple[int, ...]) -> None:
        """All are left to `all_reduce`."""

    def finish(self, prepared: PreparedSum, total: Floats) -> None:
        raise AssertionError("No all-reduce was prepared.")


class Slices:
    """Their parts are unequal, if the survey allows that. They start when they are first called."""

    def __init__(self, name: str, folder: Path) -> None:
        split = or_skip(survey_of, name, folder, strategy="tensor").facts.tensor_split
        assert split, "The survey found no tensor split."
        assert 2 in split.counts, split.reason
        mlp, width, rows = (each.mlp_step, each.mlp, 208) if (each := split.constraints) else (0, 0, 160)
        self.portions = [Portion((0, 2), (0, mlp), (0, rows)), Portion((2, 4), (mlp, width), (rows, 320))]
        self.folder, self._name = folder, name
        self._ranks: dict[Connection, multiprocessing.process.BaseProcess] = {}

    def each(self, call: Callable[[int, Any], Any]) -> list[Any]:
        """Call it in both processes at once, with the rank's number and its engine."""
        if not self._ranks:
            self._start()
        try:
            return self._ask(call)
        except BaseException:
            self.close()  # one may be waiting for the other
            raise

    def forward(self, segments: Sequence[Segment]) -> list[Any]:
        """For each segment, all ranks' columns of the logits, or else their exceptions."""

        def run(rank: int, engine: Any) -> list[Any]:
            results = engine.forward(segments)
            return [each if isinstance(each, Exception) else engine.fetch(each) for each in results]

        parts = zip(*self.each(run), strict=True)
        return [each if isinstance(each[0], Exception) else np.concatenate(each, axis=-1) for each in parts]

    def close(self) -> None:
        while self._ranks:
            pipe, process = self._ranks.popitem()
            process.kill()
            process.join()
            pipe.close()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        for rank, between in enumerate(context.Pipe()):
            near, far = context.Pipe()
            share = TensorShare(self.portions[rank], PipePeers(rank, between))
            self._ranks[near] = context.Process(target=_serve, args=(far, self._name, self.folder, share))
            self._ranks[near].start()
            far.close()
            between.close()

    def _ask(self, call: Callable[[int, Any], Any]) -> list[Any]:
        results: dict[Any, Any] = {}
        for pipe in self._ranks:
            pipe.send_bytes(cloudpickle.dumps(call))
        while waiting := [pipe for pipe in self._ranks if pipe not in results]:
            ready: list[Any] = wait(waiting, _PATIENCE)
            assert ready, "The ranks are out of step."
            results[ready[0]], failure = ready[0].recv()
            if failure:
                pytest.fail(failure, pytrace=False)
        return [results[pipe] for pipe in self._ranks]


def _serve(pipe: Connection, name: str, folder: Path, share: TensorShare) -> None:
    """A rank's life. It ends with the tests' process, whose end of `pipe` then closes."""
    engine = None
    while True:
        try:
            call = pipe.recv()
        except EOFError:
            return
        try:
            engine = engine or shard_of(name, folder, LAYERS, share=share)
            pipe.send((call(share.peers.rank, engine), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))
