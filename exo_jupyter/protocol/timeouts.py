"""The time-outs by which the Manager, the agents and the ranks tell that one of them is lost. In seconds.

Tests that wait one out shorten them all alike, so that their order holds. The factor is in a variable that
is no part of the public interface. Ranks inherit it, and ssh and Slurm pass it on to other hosts.
"""

import os
from typing import NamedTuple

SCALE_VARIABLE = "EXO_JUPYTER_TIMEOUT_SCALE"

# These allow for work, which takes as long in a test as anywhere, and so they are never scaled.
LAUNCH_SECONDS = 60.0  # for every rank to start
ANSWER_SECONDS = 30.0  # for an agent's answer
EXIT_SECONDS = 2.0  # for a process that has been told to end, or whose peer has ended


class Timeouts(NamedTuple):
    heartbeat: float = 0.5  # between a rank's heartbeats, its pings to its peers, and the watchdog's ticks
    keep_alive: float = 1.0  # between the empty frames that a remote agent is sent
    connect: float = 5.0  # for a host to accept a connection
    connection: float = 8.0  # of silence, for ssh or the Slurm tunnel. They go first, and so name the host
    silence: float = 10.0  # of a rank, of its peer, or of the Manager as an agent sees it
    retry: float = 3.0  # between launches that fail: a network may be on its way back
    absence: float = 60.0  # for a host that a model needs to come back, as after a dropped Wi-Fi connection


def timeouts() -> Timeouts:
    scale = float(os.environ.get(SCALE_VARIABLE) or 1)
    return Timeouts(*(scale * seconds for seconds in Timeouts()))
