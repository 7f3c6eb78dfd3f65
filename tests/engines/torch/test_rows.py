"""The buffers that forks share, across the ends of blocks, against plain lists."""

import gc
import random
import weakref

import numpy as np
import pytest

from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]


@pytest.mark.parametrize("window", [0, 300])
def test_forks_keep_their_own_rows_and_hold_no_more_memory_than_they_report(window):
    import torch

    from exo_jupyter.engines.torch.kv_cache.rows import Rows

    def encoded(numbers):
        return [torch.tensor(numbers, dtype=torch.float32).reshape(1, 1, -1, 1)] * 2

    draw, numbers = random.Random(window), iter(range(1, 10**7))
    alive = [(Rows(encoded([0]), 1), {0: 0})]  # each with the number that it should hold at each position
    for _ in range(1500):
        rows, wanted = alive[place := draw.randrange(len(alive))]
        action = draw.choice(["append", "append", "fork", "rewind", "evict", "free"])
        if action == "append":
            new = [next(numbers) for _ in range(draw.choice([1, 1, 100, 256]))]
            wanted |= dict(enumerate(new, rows.length))
            rows.append(encoded(new))
            rows.slide(first := rows.length - (window or rows.length))
            wanted = {position: each for position, each in wanted.items() if position >= first}
        elif action == "fork" and len(alive) < 6:
            alive.append((rows.fork(), dict(wanted)))
        elif action == "rewind" and rows.length <= (window or rows.length):
            rows.rewind(length := draw.randint(1, rows.length))
            wanted = {position: each for position, each in wanted.items() if position < length}
        elif action == "evict":
            wanted = {position: each for position, each in wanted.items() if draw.random() < 0.8}
            rows.keep(np.isin(rows.positions(), list(wanted)), rows.length)
        alive[place] = rows, wanted
        if action == "free" and len(alive) > 1:
            alive.pop(place)[0].release()
        storages = [each.untyped_storage() for rows, _ in alive for each in rows.stored()]
        assert sum({x.data_ptr(): x.nbytes() for x in storages}.values()) <= sum(x.nbytes for x, _ in alive)
        for rows, wanted in alive:
            assert rows.positions()[0].tolist() == list(wanted)
            assert rows.stored()[0].flatten().tolist() == list(wanted.values())


def test_a_copy_of_a_state_is_released_without_the_garbage_collector():
    import torch
    from transformers.cache_utils import LinearAttentionLayer

    from exo_jupyter.engines.torch.kv_cache.states import mapped

    layer = LinearAttentionLayer()
    layer.update_recurrent_state(torch.ones(1, 4))
    gc.disable()
    try:
        copied = weakref.ref(mapped(torch.clone, layer).recurrent_states[0])
        assert copied() is None
    finally:
        gc.enable()
