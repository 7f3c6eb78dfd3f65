"""Replies whose cache is compressed as it grows, so that positions run on past the context."""

import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.messages.step import EvictRows
from exo_jupyter.rank.llm import model_runner
from tests.support.caches import GREEDY, WINDOWED, assert_close, assert_holds_the_same, cramped, greedy, ids
from tests.support.delays import steps_slowed
from tests.support.engines import ENGINES, log_softmax, needs_cpu
from tests.support.losses import lose_rank

pytestmark = pytest.mark.ranks_in_threads

SINKS = exo.Budget("sinks", keep=16, every=5)


@pytest.fixture(scope="module", params=ENGINES)
def model(request, tmp_path_factory):
    folder = checkpoints.write_random(tmp_path_factory.mktemp("budget") / "short", context=300)
    with cramped(folder, 64, engine=request.param, spare=600_000) as model:
        yield model


def cut(plain):
    plain.evict(plain.positions[4:-12])


def expected_reply(plain, prompt, count, edit=None):
    """The reference's logits under SINKS, for a prompt that is read in pieces that fit the context."""
    while prompt:
        room = 64 - len(plain.positions)
        logits, prompt = [plain.extend(prompt[:room], edit)[-1]], prompt[room:]
        cut(plain)
    for _ in range(count):
        logits.append(plain.extend([logits[-1].argmax()], edit)[0])
        if len(plain.positions) == 21:
            cut(plain)
    cut(plain)
    return log_softmax(logits[:-1])


@pytest.mark.parametrize("prompt", [5, 40, 150])
def test_a_reply_runs_to_many_times_its_budget(model, tiny_folder, prompt):
    expected = expected_reply(Plain(tiny_folder), ids(prompt), 70)
    reply = model.generate(ids(prompt), max_tokens=70, budget=SINKS, **GREEDY)
    assert reply.tokens == expected.argmax(axis=-1).tolist()
    assert_close(reply.logprobs, expected.max(axis=-1))
    assert model.caches() == []


def test_a_held_cache_ends_within_its_budget_and_remembers_its_edits(model, tiny_folder):
    def edit(site, layer, values, _):
        return values / 2 if (site, layer) == ("mlp_output", 1) else None

    plain, edits = Plain(tiny_folder), [exo.Hook(1, lambda x: x / 2, site="mlp_output")]
    expected = expected_reply(plain, ids(40), 62, edit)
    with model.prefill(ids(40), edits=edits) as cache:
        reply = cache.generate(max_tokens=62, budget=SINKS, edits=edits, **GREEDY)
        assert reply.tokens == expected.argmax(axis=-1).tolist()
        assert_holds_the_same(cache, plain)
        assert (len(cache), cache.next_position) == (16, 102)
        assert_close(cache.logits(), plain.next_logits(edit))


@pytest.mark.parametrize("policy", ["key_norm", "attention", "snapkv"])
def test_a_budget_does_what_compressing_by_hand_does(model, policy):
    options, tokens = {"edits": [exo.Hook(0, lambda x: x * 1.5)], **GREEDY}, []
    reply = model.generate(ids(30), max_tokens=19, budget=exo.Budget(policy, keep=12, every=6), **options)
    with model.prefill(ids(30), edits=options["edits"]) as cache:
        tokens = [int(cache.logits().argmax())]
        for _ in range(3):
            cache.compress(policy, keep=12)
            for _ in range(6):
                tokens.append(int(cache.extend(tokens[-1:], edits=options["edits"]).argmax()))
    assert reply.tokens == tokens


def test_the_context_bounds_rows_and_the_model_bounds_positions(model, tiny_folder):
    plain = Plain(tiny_folder)
    with model.prefill(ids(16)) as cache:
        plain.extend(ids(16))
        for seed in range(5):
            assert_close(cache.extend(ids(48, seed)), plain.extend(ids(48, seed))[-1])
            with pytest.raises(exo.RequestError, match=r"holds 64 rows, and the context 64\. Compress"):
                cache.extend([1])
            cache.compress("sinks", keep=16)
            cut(plain)
        assert cache.generate(**GREEDY).tokens == greedy(plain, 44)
        with pytest.raises(exo.RequestError, match="reached position 300, and the model takes 300"):
            cache.generate(budget=SINKS)
    reply = model.generate(ids(250), budget=SINKS, **GREEDY)
    assert (len(reply.tokens), reply.finish_reason) == (50, "length")


def test_a_reply_that_fails_leaves_its_cache_as_it_was(model, tiny_folder, tmp_path):
    def fail_late(x, positions):
        assert positions[-1] < 55
        return x

    plain = Plain(tiny_folder)
    plain.extend(ids(40))
    with model.prefill(ids(40)) as cache:
        cache.save(tmp_path / "cache")
        for each in (cache, model.restore(tmp_path / "cache")):
            with pytest.raises(exo.RequestError, match="AssertionError"):
                each.generate(budget=SINKS, edits=[exo.Hook(0, fail_late)], **GREEDY)
            assert_holds_the_same(each, plain)
            each.free()


def test_a_last_eviction_that_fails_leaves_no_wrong_rows(model, tiny_folder, monkeypatch):
    def fail_once(engine, command):
        if isinstance(command, EvictRows):
            monkeypatch.undo()
            raise MemoryError
        apply(engine, command)

    plain, apply = Plain(tiny_folder), model_runner.apply_cache_operation
    expected_reply(plain, ids(16), 3)
    with model.prefill(ids(16)) as cache:
        monkeypatch.setattr(model_runner, "apply_cache_operation", fail_once)
        cache.generate(max_tokens=3, budget=SINKS, **GREEDY)
        assert_close(cache.extend([1]), plain.extend([1])[0])


@needs_cpu
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_a_reply_with_a_budget_survives_a_lost_rank(tiny_folder):
    options = {"max_tokens": 130, "budget": exo.Budget("snapkv", keep=24, every=20), **GREEDY}
    with exo.load(tiny_folder, context=64, ranks=2) as model:
        expected, cache = model.generate(ids(50), **options), model.prefill(ids(50))
        with steps_slowed():
            streams = model.stream(ids(50), **options), cache.stream(**options)
            for stream in streams:
                for _ in range(45):
                    next(stream)
                stream.pause()
            lose_rank(model)
        assert [stream.paused for stream in streams] == [True, True]
        assert cache.tokens  # it is rebuilt and can be read, though its reply is paused
        for stream in streams:
            stream.resume()
            assert stream.result().tokens == expected.tokens
        assert (cache.next_position, len(cache.positions_in(0, 0))) == (180, 24)


def test_a_budget_that_cannot_work_is_refused(model, tmp_path):
    for make, message in [
        (lambda: exo.Budget("best", keep=4), "policy must be one of"),
        (lambda: exo.Budget("sinks", keep=4, every=0), "every must be"),
        (lambda: 256, "budget must be a Budget"),
        (lambda: exo.Budget("sinks", keep=64), "fewer than the context of 64"),
    ]:
        with pytest.raises(exo.RequestError, match=message):
            model.generate("Hi", budget=make())
    assert repr(SINKS) == "Budget('sinks', keep=16, every=5)"


def test_a_window_rules_out_policies_that_run_tokens_again(tmp_path):
    with exo.load(checkpoints.write_random(tmp_path / "windowed", **WINDOWED)) as model:
        with pytest.raises(exo.RequestError, match="sliding window of 16"):
            model.generate("Hi", budget=exo.Budget("snapkv", keep=8))
        reply = model.generate(ids(40), max_tokens=30, budget=SINKS, **GREEDY)
        assert (
            reply.tokens == expected_reply(Plain(tmp_path / "windowed"), ids(40), 30).argmax(axis=-1).tolist()
        )
