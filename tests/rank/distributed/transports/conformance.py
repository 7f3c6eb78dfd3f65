"""What every transport must do. All ranks of a group run each check together, in threads or under mpirun.

mpirun -n 3 python -m tests.rank.distributed.transports.conformance FOLDER
"""

import ctypes
import json
import sys
import time
import traceback
from pathlib import Path

import numpy as np

from exo_jupyter.rank.distributed.collectives import Collectives
from exo_jupyter.rank.distributed.transports.base import PING_SECONDS, Channel
from exo_jupyter.rank.runtime.vitals import Vitals
from tests.support.processes import eventually

SIZE = 3
LARGE = 20_000_000  # bytes: more than any buffer on the way holds


def noise(count, *seed):
    return np.random.default_rng(seed).bytes(count)


def others(transport):
    return [rank for rank in range(transport.size) if rank != transport.rank]


def receive(transport, peer, channel=Channel.MESSAGE):
    began = time.perf_counter()
    while (data := transport.poll(peer, channel)) is None:
        assert time.perf_counter() - began < 60, f"nothing came from rank {peer}"
        transport.pause(time.perf_counter() - began)
    return data


def messages_of_any_size_arrive_whole_and_in_order(transport, folder):
    sizes = [5, 0, 1, 3_000_000, 2, 2**14, 2**16, 2**16 + 1, 7]
    for peer in others(transport):
        for size in sizes:
            transport.send(peer, noise(size, transport.rank, peer, size))
    for peer in others(transport):
        for size in sizes:
            assert receive(transport, peer) == noise(size, peer, transport.rank, size)


def channels_do_not_mix(transport, folder):
    for peer in others(transport):
        transport.send(peer, b"term", Channel.SUM)
        transport.send(peer, b"message")
    for peer in others(transport):
        assert receive(transport, peer) == b"message"
        assert receive(transport, peer, Channel.SUM) == b"term"
        assert transport.poll(peer, Channel.SUM) is None


def a_large_message_moves_while_both_ends_compute(transport, folder):
    """Neither end polls until it has left, so neither may the sending have waited for that."""
    with transport.moving(large=True):
        if transport.rank == 0:
            transport.send(1, noise(LARGE, 0))
            eventually(lambda: not transport.sending)
            (folder / "left").touch()
        eventually((folder / "left").exists)
    if transport.rank == 1:
        assert receive(transport, 0) == noise(LARGE, 0)


def terms_of(shape):
    """Of such different sizes that another order of adding gives other bits."""
    random = np.random.default_rng(shape)
    return [(random.normal(size=shape) * 100.0**rank).astype(np.float32) for rank in range(SIZE)]


def sums_are_added_in_the_order_of_the_ranks(transport, folder):
    collectives = Collectives(transport, Vitals())
    for shape in [(1, 64), (3, 7), (100, 1001)]:
        first, second, third = terms = terms_of(shape)
        table = np.zeros((shape[0], shape[1] + 3), np.float32)
        values = table[:, 1:-2]  # the cpu engine's are columns of a wider table
        values[...] = terms[transport.rank]
        collectives.all_reduce(values)
        np.testing.assert_array_equal(values, first + second + third)
        assert not table[:, [0, -2, -1]].any()


def a_prepared_sum_where_there_is_one_equals_the_plain_one(transport, folder):
    collectives = Collectives(transport, Vitals())
    for shape in [(1, 64), (1, 64), (2, 64)]:
        plain = terms_of(shape)[transport.rank]
        prepared = collectives.prepare(shape)
        assert bool(prepared) == (type(transport).__name__ == "MpiTransport")
        if prepared:
            prepared.terms[transport.rank] = plain
            start = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p)(prepared.start)
            assert start(len(prepared.requests), prepared.requests.ctypes.data) == 0
            total = np.empty(shape, np.float32)
            collectives.all_reduce(plain)  # while the other is under way
            collectives.finish(prepared, total)
            np.testing.assert_array_equal(total, plain)


def idle_peers_are_heard_and_their_pings_are_no_messages(transport, folder):
    time.sleep(4 * PING_SECONDS)
    eventually(lambda: transport.longest_silence()[1] < 3 * PING_SECONDS)
    assert transport.poll(others(transport)[0], Channel.PING) is None


def what_was_sent_before_closing_arrives(transport, folder):
    if transport.rank == 0:
        transport.send(1, noise(LARGE, 1))
    elif transport.rank == 1:
        assert receive(transport, 0) == noise(LARGE, 1)


CHECKS = (
    messages_of_any_size_arrive_whole_and_in_order,
    channels_do_not_mix,
    a_large_message_moves_while_both_ends_compute,
    sums_are_added_in_the_order_of_the_ranks,
    a_prepared_sum_where_there_is_one_equals_the_plain_one,
    idle_peers_are_heard_and_their_pings_are_no_messages,
    what_was_sent_before_closing_arrives,
)


def run_checks(transport, folder):
    """Leaves a file with each check's traceback, which is empty if it passed."""
    faults = {}
    for check in CHECKS:
        try:
            check(transport, folder)
            faults[check.__name__] = ""
        except Exception:
            faults[check.__name__] = traceback.format_exc()
    transport.close()
    (folder / f"{transport.rank}.json").write_text(json.dumps(faults))


if __name__ == "__main__":
    from exo_jupyter.rank.distributed.transports.mpi import MpiTransport

    run_checks(MpiTransport("tensor"), Path(sys.argv[1]))
