"""Decode steps that go through the model in one call: their results, their operations and their memory."""

import random

import mlx.core as mx
import numpy as np
import pytest

from exo_jupyter.conformance.driver import Twin, pipeline, some_heads
from exo_jupyter.conformance.models import TOKENS, WINDOW
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.mlx.batching import split
from exo_jupyter.engines.mlx.kv_cache.grouping import Claim, grouped
from tests.engines.mlx.architectures import write_checkpoint
from tests.engines.mlx.pipeline import assert_same, decode, load_shard, load_shards, step, whole_logits
from tests.support.mlx_operations import pending_operations, step_operations

_FAMILIES = (
    "qwen2 qwen3 gemma2 gemma3_text gemma4_text phi3 mixtral qwen3_moe granitemoe deepseek_v3 glm4_moe"
)
ROW = 4 * 2 * 16 * 4  # bytes: layers, keys and values, one head's width, float32


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint("llama", tmp_path)


def prefilled(folder, lengths):
    engine = load_shard(folder, range(4))
    for sequence, length in enumerate(lengths):
        step([engine], 0, [sequence + 1] * length, [], sequence)
    return engine


def active_memory():
    mx.synchronize()
    return mx.get_active_memory()


@pytest.mark.parametrize(
    "name",
    ["llama", "gpt_oss", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in _FAMILIES.split())],
)
def test_a_step_of_32_builds_few_more_operations_than_a_step_of_one(name, tmp_path):
    engines = load_shards(write_checkpoint(name, tmp_path), [0, 2, 4])
    many, one = step_operations(engines, [1 + n % 7 for n in range(32)]), step_operations(engines, [5])
    assert [1 <= ours / alone <= 1.5 for ours, alone in zip(many, one, strict=True)] == [True, True]


@pytest.mark.parametrize(
    ("kind", "cache_bits", "seed"),
    [
        ("windowed", None, 0),
        ("full", 8, 1),
        *(
            pytest.param(kind, [None, None, 16, 8][seed % 4], seed, marks=pytest.mark.exhaustive)
            for kind in ("full", "windowed")
            for seed in range(2, 10)
        ),
    ],
)
def test_any_history_of_batches_equals_the_reference(folders, kind, cache_bits, seed):
    choose, model = random.Random(seed), pipeline("mlx", folders[kind], cache_bits)
    twins = [Twin(model, Plain(model.folder, cache_bits)).extend(TOKENS[n : 2 * n]) for n in (1, 4, 15, 30)]
    for _ in range(20):
        members = choose.choice([twins, twins, twins[::2], twins[1::2]])
        steps = [(each.sequence, each.plain.length, [choose.choice(TOKENS)]) for each in members]
        results = decode(model.shards.values(), steps)
        for each, (_, _, tokens), logits in zip(members, steps, results, strict=True):
            each.close(np.array(logits), each.plain.extend(tokens))
        each = choose.choice(twins)
        length = each.plain.length
        match choose.randrange(12):
            case 0:
                each.evict(sorted(choose.sample(range(length), choose.randint(1, length))))
            case 1:
                each.evict(range(length), some_heads(length))
            case 2:
                twins.append(each.fork(length))
            case 3 if kind == "full" or length <= WINDOW:
                each.rewind(choose.randint(1, length))
            case 4:
                each.extend(TOKENS[:3]).reread(1)
            case 5:
                each.swap(0)
            case 6 if len(twins) > 3:
                model.each("free", twins.pop(twins.index(each)).sequence)
    for each in twins:
        each.check_rows()


def test_gemma2_takes_no_lane_for_a_head(tmp_path):
    folder = write_checkpoint("gemma2", tmp_path, num_attention_heads=4, num_key_value_heads=2)
    logits = decode([prefilled(folder, [5, 2])], [(0, 5, [9]), (1, 2, [9])])
    expected = [whole_logits(folder, [(tokens, [-1])]) for tokens in ([1] * 5 + [9], [2, 2, 9])]
    assert_same(np.concatenate(logits), np.concatenate(expected))


def test_a_batch_grows_past_a_block_on_tokens_that_are_not_yet_computed(folder):
    engine, tokens, chosen = prefilled(folder, [254, 2]), [[7], [8]], []
    for count in range(4):
        logits = decode([engine], [(0, 254 + count, tokens[0]), (1, 2 + count, tokens[1])])
        assert count == 0 or pending_operations(tokens[0]) > 0
        tokens = [logits[0].argmax(axis=-1), [8]]
        chosen.append(tokens[0])
    histories = [[1] * 254 + [7] + [each.item() for each in chosen[:3]], [2, 2, 8, 8, 8, 8]]
    expected = [whole_logits(folder, [(history, [-1])]) for history in histories]
    assert_same(np.concatenate(logits), np.concatenate(expected))


def test_bad_segments_leave_a_batch_unharmed(folder):
    first, last = engines = load_shards(folder, [0, 2, 4])
    for sequence in range(5):
        step(engines, 0, [sequence + 1] * 2, [], sequence)
    decode(engines, [(sequence, 2, [9]) for sequence in range(5)])
    hidden = first.forward([Segment(sequence, 3, [9]) for sequence in range(5)])
    segments = [
        Segment(0, 4, [9], [0], hidden[0]),
        Segment(1, 3, [9], [1], hidden[1]),
        Segment(2, 3, [9], [0]),
    ]
    results = last.forward(segments + [Segment(n, 3, [9], [0], hidden[n]) for n in (3, 4)])
    assert [type(each) for each in results[:3]] == [ValueError] * 3
    expected = [whole_logits(folder, [([n, n, 9, 9], [-1])]) for n in (4, 5)]
    assert_same(np.concatenate(results[3:]), np.concatenate(expected))


@pytest.mark.parametrize(("spare", "rows"), [(256, 512), (255, 256)])
def test_padding_takes_only_spare_rows(folder, spare, rows):
    engine = prefilled(folder, [300, 2, 3])
    mx.eval(decode([engine], [(0, 300, [9]), (1, 2, [9]), (2, 3, [9])], spare=spare))
    assert [engine.cache_bytes(each) / ROW for each in (0, 1, 2, None)] == [512, rows, rows, 512 + 2 * rows]


def test_padding_at_most_triples_a_groups_rows():
    claims = {sequence: Claim((256,), 2**31) for sequence in range(1, 32)} | {0: Claim((8192,), 2**31)}
    assert [(each.capacities, len(each.sequences)) for each in grouped(claims)] == [
        ((8192,), 3),
        ((256,), 29),
    ]


def test_rows_are_moved_into_lanes_and_freed_lanes_are_released(folder):
    engine, lane = prefilled(folder, [2] * 8), 256 * ROW
    empty = active_memory() - 8 * lane
    mx.eval(decode([engine], [(sequence, 2, [9]) for sequence in range(8)]))
    assert round((active_memory() - empty) / lane) == 8
    engine.free(7)
    mx.eval(decode([engine], [(sequence, 3, [9]) for sequence in range(7)]))
    assert round((active_memory() - empty) / lane) == 7
    for sequence in range(6):
        engine.free(sequence)
    assert active_memory() - empty < lane


def test_a_batch_that_no_longer_runs_gives_up_its_padding(folder):
    engine = prefilled(folder, [300, 2, 1])
    decode([engine], [(0, 300, [9]), (1, 2, [9])])
    assert engine.cache_bytes(1) == 512 * ROW
    for start in range(1, 34):
        step([engine], start, [1], [0], sequence=2)
    assert engine.cache_bytes(1) <= 256 * ROW


@pytest.mark.parametrize("parts", [1, 10, 11, 20, 21, 123])
def test_a_split_has_the_parts_of_numpys(parts):
    edges, array = np.cumsum(np.arange(1, parts) % 3 + 1).tolist(), np.arange(300)
    actual = split(mx.array(array), edges, axis=0)
    assert [each.tolist() for each in actual] == [each.tolist() for each in np.split(array, edges)]
