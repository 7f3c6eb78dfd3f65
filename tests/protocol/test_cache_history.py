import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.llm import cache_history
from exo_jupyter.protocol.llm.cache_history import Appended, CacheHistory, Evicted, Rewound, Written
from exo_jupyter.protocol.llm.held_rows import pack_heads, unpack_heads
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.wire import encode

PATCH = (EditSpec("Patch", 0, "residual", values=Tensor.of(np.ones((1, 2**18), np.float32))),)
STEER = (EditSpec("Ablate", 0, "residual"),)


def replayed(changes):
    """Two heads, each a dict from a position to all that its row depends on."""
    heads, length = [{}, {}], 0
    for change in changes:
        match change:
            case Appended(tokens, edits):
                for token in tokens:
                    row = hash((token, bool(edits), *(tuple(head.items()) for head in heads)))
                    heads, length = [head | {length: row} for head in heads], length + 1
            case Evicted(positions, packed):
                assert max(positions) < length
                goes = (
                    [[True] * len(positions)] * 2
                    if packed is None
                    else unpack_heads(packed, len(positions))[0]
                )
                for head, lost in zip(heads, goes, strict=True):
                    for position in np.array(positions)[lost]:
                        head.pop(position, None)
            case Rewound(length):
                heads = [{at: row for at, row in head.items() if at < length} for head in heads]
            case Written(layer, tensors):
                rows = tensors["keys"].raw().tolist()
                heads[layer] = dict(zip(heads[layer], rows, strict=True))
    return heads, length


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from("aaerrw"), st.integers(0, 10**6)), max_size=20))
def test_a_history_replays_to_what_its_changes_made(steps):
    history, changes = CacheHistory(), []
    for kind, seed in steps:
        (heads, length), dice = replayed(changes), np.random.default_rng(seed)
        if kind == "a" or not length:
            change = Appended(tuple(dice.integers(9, size=1 + seed % 5).tolist()), STEER * (seed % 3 == 0))
        elif kind == "e":
            positions = tuple(sorted({*dice.integers(length, size=3).tolist()}))
            change = Evicted(
                positions, pack_heads(dice.random((1, 2, len(positions))) < 0.5 if seed % 2 else None)
            )
        elif kind == "r":
            change = Rewound(seed % length)
        else:
            change = Written(seed % 2, {"keys": Tensor.of(dice.integers(99, size=len(heads[seed % 2])))})
        changes.append(change)
        history = history.after(change)
        assert replayed(history.changes) == replayed(changes)
        assert history.length == replayed(changes)[1]
        assert len(encode(history.changes)) <= history.nbytes + 1


def test_what_was_rewound_is_forgotten():
    start = history = CacheHistory().after(Appended((1, 2, 3)))
    for _ in range(300):
        history = history.after(Appended((4, 5), PATCH)).after(Evicted((3,))).after(Rewound(3))
    assert history == start


def test_a_history_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(cache_history, "MAX_HISTORY_BYTES", 2**23)
    history = CacheHistory()
    for count in range(1, 10):
        history = history.after(Appended((1,), PATCH))
        assert history.why_untraceable == "its changes take over 8 MiB" * (count >= 8)
    assert history.nbytes == 0


def test_a_replay_needs_a_context_only_for_the_rows_held():
    history = CacheHistory().after(Appended((1,) * 20))
    for start in range(0, 100, 10):
        history = history.after(Evicted(tuple(range(start, start + 10)), left=10)).after(Appended((1,) * 10))
    assert (history.length, history.most_rows) == (120, 20)
