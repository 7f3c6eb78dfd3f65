"""Whatever `describe` allows to be done with a cache, for every architecture, against the whole model."""

import re
from itertools import pairwise

import mlx.core as mx
import msgspec
import numpy as np
import pytest
from mlx_lm.models import cache as stock_caches

from exo_jupyter.conformance.plain import rounded
from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.intercept import wrap
from exo_jupyter.engines.mlx.survey import survey
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import LoadError, RequestError
from exo_jupyter.protocol.model_spec import Survey
from exo_jupyter.protocol.wire import encode
from tests.engines.mlx.architectures import WINDOW, write_checkpoint
from tests.engines.mlx.pipeline import (
    Pipeline,
    assert_same,
    decode,
    load_shard,
    split_logits,
    step,
    whole_logits,
    whole_model,
)
from tests.engines.mlx.test_sweep import every_architecture, shape_of

_QUICK = {"llama", "gpt2", "gpt_oss", "llama4", "deepseek_v32", "falcon_h1", "gemma3n", "longcat_flash_ngram"}
_NO_CACHE_BITS = {
    **dict.fromkeys(["mamba", "mamba2", "rwkv7"], "no keys or values"),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa", "minimax_m3_vl"], "reaches into"),
    "deepseek_v41": "own kind",
}
TOKENS = [3, 14, 15, 9, 26, 5, 35, 8, 9, 7, 32, 38, 46, 26, 43, 27]


def masked_logits(folder, steps, monkeypatch, prepare=lambda model, patch: None):
    """The whole model with every row kept. `steps` has tokens, and the positions hidden from them."""
    hidden = []

    def make_mask(cache, tokens, return_array=False, window_size=None):
        keys = np.arange(cache.offset + tokens)
        distance = keys[-tokens:, None] - keys
        window = window_size or getattr(cache, "max_size", len(keys))
        mask = mx.array((distance >= 0) & (distance < window) & ~np.isin(keys, hidden))
        return mask[None, None] if tokens == 1 else mask  # as a sparse indexer expects it

    def create_attention_mask(h, cache=None, window_size=None, return_array=False):
        while not hasattr(cache, "offset"):
            cache = cache[0]
        return make_mask(cache, h.shape[1], window_size=window_size)

    model = whole_model(folder)
    caches, logits = stock_caches.make_prompt_cache(model), []
    with monkeypatch.context() as patch:
        patch.setattr(stock_caches.RotatingKVCache, "update_and_fetch", stock_caches.KVCache.update_and_fetch)
        for kind in (stock_caches.KVCache, stock_caches.RotatingKVCache):
            patch.setattr(kind, "make_mask", make_mask)
        for module in {type(part).__module__ for part in model.modules()}:
            if module.startswith("mlx_lm"):
                patch.setattr(f"{module}.create_attention_mask", create_attention_mask, raising=False)
        prepare(model, patch)
        for tokens, hidden[:] in steps:
            logits.append(np.array(model(mx.array([tokens]), cache=caches)[0]))
    return logits


def check_forks(model, expected):
    """Sequence 0 has run 9 tokens, the last two one by one, which turns a window into a ring."""
    model.each("fork", 0, 1, 9)
    model.run(9, [1], sequence=1)
    model.each("fork", 0, 2, 9)
    model.run(10, [2, 3], sequence=1)
    assert_same(model.run_all(9, TOKENS[9:], sequence=2), expected[9:])


def check_swaps(model, expected):
    model.each("fork", 0, 1, 9)
    model.each("swap_out", 1, 0)
    assert [engine.cache_bytes(1) for engine in model.engines] == [0] * len(model.engines)
    model.each("swap_in", 1)
    assert_same(model.run_all(9, TOKENS[9:], sequence=1), expected[9:])


def check_batches(model, expected):
    """Two sequences decode together, from within a window and from beyond it, and a third joins them."""
    model.each("fork", 0, 4, 9)
    model.run(0, TOKENS[:1], sequence=5)
    model.run(0, TOKENS[:2], sequence=6)
    lengths = {4: 9, 5: 1, 6: 2}
    for members in [[4, 5], [4, 5], [4, 5, 6], [4, 5, 6], [5, 6]]:
        starts = [lengths[each] for each in members]
        logits = decode(model.engines, [(each, lengths[each], [TOKENS[lengths[each]]]) for each in members])
        assert_same(np.concatenate(logits), expected[starts])
        lengths |= {each: lengths[each] + 1 for each in members}
    assert_same(model.run(13, TOKENS[13:], sequence=4), expected[13:])


def check_rewinds(model, expected):
    length = WINDOW if any(facts.window for facts in model.facts) else 7
    model.run(0, TOKENS[:2] + [1] * (length - 2), sequence=1)
    model.each("fork", 1, 2, 1)
    model.each("rewind", 1, 2)
    assert_same(model.run_all(2, TOKENS[2:], sequence=1), expected[2:])
    assert_same(model.run_all(1, TOKENS[1:], sequence=2), expected[1:])


def check_rereads(model, expected):
    before = model.save(0)
    start = 8 if any(facts.window for facts in model.facts) else 5
    assert_same(model.run(start, TOKENS[start:9], reread=True), expected[start:9], spread=expected)
    assert encode(model.save(0)) == encode(before)


def check_saves(model, other, expected):
    model.run(0, TOKENS[:1], sequence=1)
    for sequence, length in [(0, 9), (1, 1)]:
        saved = msgspec.msgpack.decode(encode(model.save(sequence)), type=list[dict[str, Tensor]])
        other.restore(3, length, range(length), saved)
        assert_same(other.run_all(length, TOKENS[length:], sequence=3), expected[length:])


def check_rows(model):
    for layer, (facts, tensors) in enumerate(zip(model.facts, model.save(0), strict=True)):
        assert ("keys" in tensors) == (facts.rows == "keys")
        if facts.rows != "none":
            names = ["keys", "values"] if facts.rows == "keys" else ["latent", "latent"]
            for name, norms in zip(names, model.owner(layer).norms(0, layer), strict=True):
                assert norms.shape == (facts.kv_heads, min(facts.window or 9, 9))
                np.testing.assert_allclose(norms, np.linalg.norm(tensors[name].floats(), axis=-1), rtol=1e-5)


def check_evictions(model, other, folder, monkeypatch):
    first, second = [1, 2, 6, 8], [0, 10]
    steps = [(TOKENS[:9], []), (TOKENS[9:10], first), (TOKENS[10:12], first)]
    steps += [(tokens, first + second) for tokens in (TOKENS[12:13], TOKENS[13:])]
    expected = masked_logits(folder, steps, monkeypatch)
    model.each("evict", 0, first)
    actual = [model.run(9, TOKENS[9:10]), model.run(10, TOKENS[10:12])]
    model.each("evict", 0, second)
    other.restore(0, 12, sorted(set(range(12)) - {*first, *second}), model.save(0))
    for pipeline in (model, other):
        later = [pipeline.run(12, TOKENS[12:13]), pipeline.run(13, TOKENS[13:])]
        assert_same(np.concatenate(actual + later), np.concatenate(expected[1:]))
    assert_same(model.run(15, TOKENS[15:], reread=True), expected[-1][-1:], spread=expected[-1])


def check_evictions_by_head(model, other, folder, monkeypatch):
    """Of the first 9 rows, each head loses its own."""
    shape = (len(model.facts), max(facts.kv_heads for facts in model.facts), 9)
    gone = np.random.default_rng(0).random(shape) < 0.5
    donors = [re.search(r"of layer (\d+)", facts.holds) for facts in model.facts]
    owners = [int(donor[1]) if donor else layer for layer, donor in enumerate(donors)]
    attend, running = mx.fast.scaled_dot_product_attention, []

    def masked(q, k, v, *, mask, **options):
        if k.shape[2] > 9:
            hidden = np.pad(gone[running[-1], : k.shape[1]], ((0, 0), (0, k.shape[2] - 9)))
            mask = mask & mx.array(~hidden.repeat(q.shape[1] // k.shape[1], axis=0)[:, None])
        return attend(q, k, v, mask=mask, **options)

    def prepare(whole, patch):
        patch.setattr(mx.fast, "scaled_dot_product_attention", masked)
        for layer, owner in zip(whole.layers, owners, strict=True):
            wrap(
                layer,
                lambda call, *args, owner=owner, **kwargs: running.append(owner) or call(*args, **kwargs),
            )

    _, expected = masked_logits(folder, [(TOKENS[:9], []), (TOKENS[9:], [])], monkeypatch, prepare)
    model.run(0, TOKENS[:9], sequence=1)
    model.each("evict", 1, range(9), gone)
    other.restore(1, 9, range(9), model.save(1), ~gone)
    for pipeline in (model, other):
        assert_same(pipeline.run_all(9, TOKENS[9:], sequence=1), expected)


@every_architecture(_QUICK)
def test_all_that_a_cache_is_said_to_allow_gives_whole_logits(name, tmp_path, monkeypatch):
    folder = write_checkpoint(name, tmp_path)
    n_layers, cuts = shape_of(name)
    model, whole = Pipeline(folder, [0, *cuts, n_layers]), Pipeline(folder, [0, n_layers])
    assert model.facts == whole.facts
    unable = {ability for facts in model.facts for ability in facts.unable}
    expected = whole_logits(folder, [(TOKENS, list(range(len(TOKENS))))])
    for start, stop in pairwise([0, 7, 8, 9]):
        for pipeline in (model, whole):
            pipeline.run(start, TOKENS[start:stop])
    check_rows(model)
    check_forks(model, expected)
    check_swaps(model, expected)
    for pipeline in (model, whole):
        check_batches(pipeline, expected)
    if "rewind" not in unable:
        check_rewinds(model, expected)
    if "reread" not in unable:
        check_rereads(model, expected)
    if "save" not in unable:
        check_saves(model, whole, expected)
        check_saves(whole, model, expected)
    if "evict" not in unable:
        check_evictions(model, whole, folder, monkeypatch)
    if "evict_heads" not in unable:
        check_evictions_by_head(model, whole, folder, monkeypatch)


@every_architecture({"llama4", "gemma3n", "deepseek_v32", "mamba"})
def test_8_bit_caches_equal_rounded_rows_or_are_refused(name, tmp_path, monkeypatch):
    folder = write_checkpoint(name, tmp_path)
    if name in _NO_CACHE_BITS:
        with pytest.raises(LoadError, match=f"cache_bits=8: .*{_NO_CACHE_BITS[name]}"):
            survey(Checkpoint(folder), Survey(str(folder), cache_bits=8))
        return
    n_layers, cuts = shape_of(name)
    actual = split_logits(Pipeline(folder, [0, *cuts[:1], n_layers], cache_bits=8).engines)
    for kind in (stock_caches.KVCache, stock_caches.RotatingKVCache, stock_caches.ChunkedKVCache):

        def update(cache, *pair, original=kind.update_and_fetch):
            return original(cache, *(mx.array(rounded(np.array(x), 8).astype(np.float32)) for x in pair))

        monkeypatch.setattr(kind, "update_and_fetch", update)
    assert_same(actual, whole_logits(folder))


@pytest.mark.parametrize("cache_bits", [None, 16, 8])
def test_a_cache_takes_no_more_than_the_survey_counts(cache_bits, tmp_path):
    folder = write_checkpoint("llama", tmp_path, num_key_value_heads=2)
    costs = survey(Checkpoint(folder), Survey(str(folder), cache_bits=cache_bits))[1].caches
    row = sum(cost.per_token for layer in costs for cost in layer)
    engine = load_shard(folder, range(4), cache_bits=cache_bits)
    step([engine], 0, [1] * 300, [])
    assert engine.cache_bytes() == 512 * row
    engine.fork(0, 1, 100)
    step([engine], 100, [1], [], sequence=1)
    assert engine.cache_bytes(1) == 256 * row
    engine.evict(0, range(200), np.broadcast_to([[True], [False]], (4, 2, 200)))
    step([engine], 300, [1], [])
    assert engine.cache_bytes(0) == (256 + 512) / 2 * row


def test_a_fork_takes_no_memory_until_its_source_changes(tmp_path):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    step([engine], 0, [1] * 512, [])
    mx.synchronize()
    before = mx.get_active_memory()
    for target in range(1, 9):
        engine.fork(0, target, 504 + target)
    assert mx.get_active_memory() - before < engine.cache_bytes(0) / 2


def test_rows_by_head_that_pass_by_the_attention_kernel_are_refused(tmp_path, monkeypatch):
    engine = load_shard(write_checkpoint("llama", tmp_path, num_key_value_heads=2), range(4))
    step([engine], 0, [1, 2, 3], [])
    engine.evict(0, [1], np.broadcast_to([[True], [False]], (4, 2, 1)))
    attend = mx.fast.scaled_dot_product_attention
    monkeypatch.setattr(
        mx.fast, "scaled_dot_product_attention", lambda q, k, v, **more: attend(q, k + 0, v, **more)
    )
    with pytest.raises(RequestError, match="Evict the same positions from all heads"):
        step([engine], 3, [4], [0])


def test_a_window_holds_its_last_rows_in_order(tmp_path):
    """The first layer's keys depend on no earlier token, so a model without windows has the same."""
    sliding = Pipeline(write_checkpoint("llama+sliding", tmp_path / "sliding"), [0, 4])
    full = Pipeline(write_checkpoint("llama", tmp_path / "full"), [0, 4])
    for start, stop in pairwise([0, 2, 3, 9, 10, 11, 13]):
        for model in (sliding, full):
            model.run(start, TOKENS[start:stop])
        for name in ("keys", "values"):
            expected = full.save(0)[0][name].floats()[:, -WINDOW:]
            np.testing.assert_array_equal(sliding.save(0)[0][name].floats(), expected)


@pytest.mark.parametrize("how", ["evict", "rewind", "fork"])
def test_dropped_rows_release_their_memory(how, tmp_path):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    before = mx.get_active_memory()
    step([engine], 0, [1] * 1024, [])
    full = engine.cache_bytes(0)
    if how == "fork":
        engine.fork(0, 1, 16)
        engine.free(0)
    else:
        getattr(engine, how)(0, range(16, 1024) if how == "evict" else 16)
    assert engine.cache_bytes() == full * 16 / 1024
    mx.synchronize()
    assert mx.get_active_memory() - before < full / 8


def test_a_rewind_mends_a_segment_that_failed_between_layers(tmp_path, monkeypatch):
    folder = write_checkpoint("llama+sliding", tmp_path)
    model = Pipeline(folder, [0, 4])
    model.run(0, TOKENS[:3])
    with monkeypatch.context() as patch:
        patch.setattr(stock_caches.KVCache, "update_and_fetch", None)
        (failure,) = model.engines[0].forward([Segment(0, 3, [1] * 8)])
    assert isinstance(failure, TypeError)
    model.each("rewind", 0, 3)
    assert_same(model.run_all(3, TOKENS[3:]), whole_logits(folder, [(TOKENS, list(range(3, 16)))]))


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        (None, r"holds the tensors \['keys', 'values'\], not \['values'\]"),
        (np.zeros((1, 3, 16), np.float32), r"shape \[1, 2, 16\], not as float32 of the shape \[1, 3, 16\]"),
        (np.zeros((1, 2, 16), np.int32), "as floats .* not as int32"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(keys, complaint, tmp_path):
    engine = load_shard(write_checkpoint("llama", tmp_path), range(4))
    arrays = {"keys": keys, "values": np.zeros((1, 2, 16), np.float32)}
    engine.create(0, 5, [0, 4])
    with pytest.raises(RequestError, match=complaint):
        engine.write(0, 0, {name: Tensor.of(array) for name, array in arrays.items() if array is not None})


@pytest.mark.parametrize("name", ["gemma3_text", "deepseek_v32", "qwen3_next"])
def test_bfloat16_caches_are_restored_bit_for_bit(name, tmp_path):
    model = Pipeline(write_checkpoint(name, tmp_path, dtype="bfloat16"), [0, 2, 4])
    model.run(0, TOKENS[:6])
    model.restore(1, 6, range(6), model.save(0))
    assert encode(model.save(1)) == encode(model.save(0))
    np.testing.assert_array_equal(model.run(6, TOKENS[6:], sequence=1), model.run(6, TOKENS[6:]))


def test_a_sequence_goes_on_after_all_of_its_rows_are_evicted(tmp_path, monkeypatch):
    folder = write_checkpoint("llama+sliding", tmp_path)
    model = Pipeline(folder, [0, 2, 4])
    model.run(0, TOKENS[:6])
    model.each("evict", 0, range(6))
    assert model.save(0)[0]["keys"].shape == (1, 0, 16)
    model.restore(1, 6, [], model.save(0))
    _, expected = masked_logits(folder, [(TOKENS[:6], []), (TOKENS[6:], range(6))], monkeypatch)
    for sequence in (0, 1):
        assert_same(model.run_all(6, TOKENS[6:], sequence=sequence), expected)
