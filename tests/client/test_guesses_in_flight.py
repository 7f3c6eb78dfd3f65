"""A reply whose guesses fill a pipeline is the reply that it would be without them."""

import contextlib
import threading

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.kv_cache import ReadLayer
from exo_jupyter.protocol.messages.rank import Cancel, Pause
from exo_jupyter.rank.event_loop import EventLoop
from exo_jupyter.rank.llm.model_runner import ModelRunner
from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost
from exo_jupyter.rank.llm.scheduling.speculative import NgramDrafter
from tests.support.caches import GREEDY, WINDOWED, assert_close, assert_holds_the_same, cramped, ids
from tests.support.engines import log_softmax, needs_cpu
from tests.support.losses import kill_rank

pytestmark = [pytest.mark.ranks_in_threads, needs_cpu]

PROMPT, WINDOW, CONTEXT = ids(10), 64, 256
SAMPLED = {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.3, "top_logprobs": 2, "ignore_eos": True}
SHORT = SAMPLED | {"max_tokens": 32}


class Oracle:
    """Makes prompt lookup guess `reply`, but for a slip at every `period`th token. It watches the steps."""

    def __init__(self, monkeypatch):
        self.reply, self.period, self._monkeypatch = [], 7, monkeypatch
        self.outcomes = set()  # of the steps of nothing but guesses: whether the last rank ran them
        self._before = lambda segment, is_last: None
        engine_input = ModelRunner._engine_input

        def draft(drafter, cost, most, assumed):
            start = drafter._count + len(assumed)
            coming = list(enumerate(self.reply))[start - len(PROMPT) : drafter._limit - len(PROMPT)]
            return [token ^ ((at + 1) % self.period == 0) for at, token in coming[: min(most, 3)]]

        def watched(runner, segment, run, received):
            self._before(segment, bool(run.sampler))
            given = engine_input(runner, segment, run, received)
            if segment.assumed and run.sampler:
                self.outcomes.add(given is not None)
            return given

        monkeypatch.setattr(NgramDrafter, "draft", draft)
        monkeypatch.setattr(DraftCost, "observe", lambda *_: None)  # no clock decides which steps there are
        monkeypatch.setattr(ModelRunner, "_engine_input", watched)

    @contextlib.contextmanager
    def stalled(self, start):
        """Gives `start`'s stream, held up with wrong guesses in flight until it is read or stopped."""
        self.period, handle, at = 1, EventLoop._handle, len(PROMPT) + 20
        has_come, is_ahead, is_free = (threading.Event() for _ in range(3))

        def before(segment, is_last):
            if segment.start == at and not segment.assumed:
                has_come.set()
                if is_last:
                    is_free.wait(20)
            elif has_come.is_set() and segment.start == at + 4:  # after that token and its draft of three
                is_ahead.set()

        def handled(loop, message):
            handle(loop, message)
            if isinstance(message, Cancel | Pause) or isinstance(getattr(message, "work", None), ReadLayer):
                is_free.set()

        self._before, self.release = before, is_free.set
        with start() as stream:
            assert is_ahead.wait(20)
            self._monkeypatch.setattr(EventLoop, "_handle", handled)
            try:
                yield stream
            finally:
                is_free.set()

    def learn(self, model, **options):
        expected = model.generate(PROMPT, speculate=False, **options)
        self.reply = expected.tokens
        return expected


@pytest.fixture
def oracle(monkeypatch):
    return Oracle(monkeypatch)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config, weights = checkpoints.llama(**WINDOWED | {"sliding_window": WINDOW})
    return checkpoints.write(tmp_path_factory.mktemp("guesses") / "windowed", config, weights)


@pytest.fixture(
    scope="module",
    params=[
        "cpu cpu cpu",
        *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("cpu mlx", "mlx cpu")),
    ],
)
def model(request, folder):
    with cramped(folder, CONTEXT, engine=request.param.split()) as model:
        yield model


def assert_same(reply, expected):
    assert (reply.tokens, reply.text, reply.finish_reason) == (expected.tokens, expected.text, "length")
    np.testing.assert_allclose(reply.logprobs, expected.logprobs, atol=1e-4)


def test_seeds_penalties_logprobs_and_edits_are_as_without_guesses_also_past_a_window(model, oracle):
    nudges = np.random.default_rng(0).normal(0, 0.1, (WINDOW, 64))  # another at each position
    options = SAMPLED | {"max_tokens": WINDOW, "edits": [exo.Steer(1, nudges, positions=range(WINDOW))]}
    expected = oracle.learn(model, **options)
    for oracle.period in (3, 8):
        assert_same(model.generate(PROMPT, **options), expected)
    assert oracle.outcomes == {True, False}


def test_wherever_a_reply_ends_its_cache_holds_no_guess(model, folder, oracle):
    tokens = oracle.learn(model, max_tokens=30, **SAMPLED).tokens
    stops = [at for at, token in enumerate(tokens) if 32 < token < 127 and tokens.index(token) == at]
    assert len(stops) >= 4
    for count, options in [
        *((count, {"max_tokens": count}) for count in (7, 9)),
        *((at + 1, {"stop": chr(tokens[at]), "max_tokens": 100}) for at in stops[:4]),
    ]:
        plain, cache = Plain(folder), model.prefill(PROMPT)
        logits = plain.extend(PROMPT + tokens[:count])[-1]
        assert cache.generate(**options, **SAMPLED).tokens == tokens[:count]
        assert_holds_the_same(cache, plain)
        assert_close(cache.logits(), logits)
        cache.free()

        model.clear_prefixes()
        assert model.generate(PROMPT, **options, **SAMPLED).tokens == tokens[:count]
        later = model.generate([*PROMPT, *tokens[:count], 5], max_tokens=1, **GREEDY)
        assert later.usage.cached_tokens >= len(PROMPT) + count - 1
        np.testing.assert_allclose(later.logprobs, [log_softmax(plain.extend([5])).max()], atol=1e-4)
    assert oracle.outcomes == {True, False}


def test_a_cache_that_is_read_during_its_reply_shows_no_guess(model, folder, oracle):
    expected, cache = oracle.learn(model, **SHORT), model.prefill(PROMPT)
    with oracle.stalled(lambda: cache.stream(**SHORT)) as stream:
        keys = cache.keys(3)  # the last rank's, which has left the wrong guesses out
        assert_same(stream.result(), expected)
    (plain := Plain(folder)).extend(PROMPT + expected.tokens[:21])
    assert_close(keys, plain.keys(3))
    cache.free()


def test_a_cancel_among_wrong_guesses_leaves_the_cache_with_the_reply_so_far(model, folder, oracle):
    expected, cache, plain = oracle.learn(model, **SHORT), model.prefill(PROMPT), Plain(folder)
    with oracle.stalled(lambda: cache.stream(**SHORT)) as stream:
        stream.cancel()
        assert stream.result().tokens == expected.tokens[:21]
    assert_close(cache.logits(), plain.extend(PROMPT + expected.tokens[:21])[-1])
    assert_holds_the_same(cache, plain)
    cache.free()


def test_a_reply_is_preempted_among_wrong_guesses(model, oracle):
    expected = oracle.learn(model, **SHORT)
    with oracle.stalled(lambda: model.stream(PROMPT, **SHORT)) as stream:
        stream.pause()
        model.score(ids(CONTEXT, 1))
        stream.resume()
        assert_same(reply := stream.result(), expected)
    assert reply.stats.preemptions == 1


@pytest.mark.slow
def test_a_reply_goes_on_after_a_rank_is_lost_with_guesses_in_flight(folder, oracle):
    with exo.load(folder, ranks=2, engine="cpu", name="lost") as model:
        expected = oracle.learn(model, **SHORT)
        with oracle.stalled(lambda: model.stream(PROMPT, **SHORT)) as stream:
            kill_rank(model)
            oracle.period = 7
            oracle.release()
            with pytest.warns(exo.RestartWarning):
                assert_same(stream.result(), expected)
