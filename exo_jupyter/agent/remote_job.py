"""Runs a job's processes on a remote host, for exactly as long as the Manager can be reached."""

import os
import shutil
import subprocess
import threading
import time
from pathlib import Path

from exo_jupyter.agent.lifeline import Lifeline
from exo_jupyter.agent.programs import mpi_program, prepare_ranks, python_module, under_reaper
from exo_jupyter.agent.reaper import kill_session
from exo_jupyter.agent.scratch import private_directory
from exo_jupyter.protocol.messages.agent import Exited, RunJob, rank_tag

_POLL_SECONDS = 0.1
_LAST_WORDS_SECONDS = 0.3
_LONGEST_LINE = 2000  # bytes. Below PIPE_BUF on Linux, so that the ranks' lines do not mix


def run(request: RunJob, lifeline: Lifeline) -> Exited:
    """Run this host's part of a job, until the first of its processes ends."""
    lifeline.holding = True
    started: list[_RankProcess] = []
    try:
        for rank in request.ranks if request.daemon_arguments is None else request.ranks[:1]:
            started.append(_RankProcess(request, rank))
        while not lifeline.broken.wait(_POLL_SECONDS):
            for each in started:
                if (code := each.reaper.poll()) is not None:
                    return Exited(each.rank, code)
        return Exited(request.ranks[0], None)
    finally:
        for each in started:
            each.kill()


class _RankProcess:
    """A rank, or Open MPI's daemon, under a reaper. Its output goes to stderr, with the rank on each line."""

    def __init__(self, request: RunJob, rank: int) -> None:
        self.rank = rank
        command, variables = python_module("exo_jupyter.rank"), {}
        if request.daemon_arguments is not None:
            command = [mpi_program("prted"), *request.daemon_arguments]
            variables = dict.fromkeys(("PRTE_PREFIX", "PMIX_PREFIX"), str(Path(command[0]).parents[1]))
        self._scratch = private_directory()
        direct = rank if request.daemon_arguments is None else None
        self.reaper = subprocess.Popen(
            under_reaper(command, self._scratch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=prepare_ranks(self._scratch, request.rendezvous, request.threads, direct) | variables,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_output_on, daemon=True)
        self._reader.start()

    def kill(self) -> None:
        while kill_session(self.reaper.pid):
            time.sleep(0.01)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._reader.join(_LAST_WORDS_SECONDS)

    def _pass_output_on(self) -> None:
        assert self.reaper.stdout
        while line := self.reaper.stdout.readline(_LONGEST_LINE):
            os.write(2, rank_tag(self.rank).encode() + line.rstrip(b"\n") + b"\n")
