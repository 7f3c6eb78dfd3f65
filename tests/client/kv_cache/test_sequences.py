"""Any sequence of changes to caches, through real ranks, against a plain reference."""

import re

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import exo_jupyter as exo
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.requests import Prefilled
from tests.support.caches import GREEDY, assert_close, assert_holds_the_same, cramped, greedy, ids
from tests.support.delays import steps_slowed
from tests.support.engines import log_softmax, needs_cpu

pytestmark = pytest.mark.ranks_in_threads

choices = st.integers(0, 10**6)
lengths = st.sampled_from([1, 1, 2, 5, 17, 70, 130])
some = st.none() | st.sets(st.integers(0, 1), min_size=1).map(sorted)


PIPELINE = {"engine": ["cpu", "mlx", "cpu"]}
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def model(request, tiny_folder):
    with cramped(tiny_folder, 3072, spare=2000, **request.param) as model:
        yield model


@pytest.mark.parametrize(
    ("model", "examples"),
    [
        pytest.param({"engine": "cpu"}, 12, marks=needs_cpu),
        pytest.param(PIPELINE, 4, marks=[needs_cpu, pytest.mark.slow]),
        pytest.param(PIPELINE, 12, marks=[needs_cpu, exhaustive]),
        pytest.param({"engine": "cpu", "ranks": 2, "strategy": "tensor"}, 12, marks=[needs_cpu, exhaustive]),
        pytest.param({"engine": "mlx"}, 12, marks=exhaustive),
    ],
    ids=["cpu", "pipeline, briefly", "pipeline", "tensor", "mlx"],
    indirect=["model"],
)
def test_any_sequence_of_changes_equals_a_plain_reference(model, examples, tiny_folder, tmp_path):
    preemptions = []

    class Caches(RuleBasedStateMachine):
        """Each entry is a cache, its reference, its last logits unless a cut has outdated them, and the
        positions whose tokens a file has left out.
        """

        @initialize(length=lengths)
        def prefill(self, length):
            plain = Plain(tiny_folder)
            self.entries = [[model.prefill(ids(length)), plain, plain.extend(ids(length))[-1], set()]]

        def teardown(self):
            for cache, *_ in getattr(self, "entries", ()):
                cache.free()

        def pick(self, choice):
            return self.entries[choice % len(self.entries)]

        def next_logits(self, entry):
            return entry[1].next_logits() if entry[2] is None else entry[2]

        @rule(choice=choices, length=lengths, all_logits=st.booleans())
        def extend(self, choice, length, all_logits):
            cache, plain, *_ = entry = self.pick(choice)
            expected = plain.extend(tokens := ids(length, choice))
            assert_close(
                cache.extend(tokens, all_logits=all_logits), expected if all_logits else expected[-1]
            )
            entry[2] = expected[-1]

        @rule(choice=choices, length=lengths)
        def score(self, choice, length):
            cache, plain, *_ = entry = self.pick(choice)
            if plain.length:
                rows = [self.next_logits(entry), *plain.extend(tokens := ids(length, choice))]
                assert_close(cache.score(tokens), log_softmax(rows[:-1])[np.arange(length), tokens])
                entry[2] = rows[-1]

        @rule(choice=choices, count=st.integers(1, 4))
        def generate(self, choice, count):
            cache, plain, *_ = entry = self.pick(choice)
            if plain.length:
                expected = greedy(plain, count, self.next_logits(entry))
                assert cache.generate(max_tokens=count, **GREEDY).tokens == expected
                entry[2] = None

        @rule(choice=choices)
        def fork(self, choice):
            cache, plain, logits, unknown = self.pick(choice)
            self.entries = [*self.entries[-2:], [cache.fork(), plain.fork(), logits, set(unknown)]]

        @rule(choice=choices, count=lengths)
        def rewind(self, choice, count):
            cache, plain, *_ = entry = self.pick(choice)
            if count := min(count, len(plain.positions)):
                cache.rewind(count)
                plain.rewind(plain.length - (plain.positions[-count] if count < len(plain.positions) else 0))
                entry[2] = None

        @rule(choice=choices, share=st.sampled_from([0.1, 0.5, 0.95]), layers=some, heads=some)
        def evict(self, choice, share, layers, heads):
            cache, plain, *_ = entry = self.pick(choice)
            shuffled = np.random.default_rng(choice).permutation(plain.positions)
            if len(positions := shuffled[: int(share * len(shuffled))]):
                layers = layers and [2 * layer + 1 for layer in layers]
                cache.evict(positions, layers=layers, heads=heads)
                plain.evict(positions.tolist(), layers, heads)
                entry[2] = None

        @rule(choice=choices, layer=st.integers(0, 3), name=st.sampled_from(["keys", "values"]))
        def write(self, choice, layer, name):
            cache, plain, *_ = entry = self.pick(choice)
            if plain.length:
                rows = np.random.default_rng(choice).normal(size=plain.keys(layer).shape)
                cache.write(layer, **{name: rows})
                plain.write(layer, **{name: rows})
                entry[2] = None

        @rule(choice=choices)
        def pause_a_reply_and_cancel_it(self, choice):
            cache, plain, *_ = entry = self.pick(choice)
            if plain.length:
                with cache.stream(max_tokens=20, **GREEDY) as stream:
                    next(stream)
                    stream.pause()
                    keys = cache.keys(3)
                    stream.resume() if choice % 2 else None
                tokens, before = stream.result().tokens, len(plain.positions)
                assert tokens == greedy(plain, len(tokens), self.next_logits(entry))
                assert_close(keys, plain.keys(3)[:, : max(before, keys.shape[1])])
                entry[2] = None

        @rule(choice=choices)
        def preempt_a_reply_that_shares_a_caches_rows(self, choice):
            if len(prompt := [*self.pick(choice)[1].history, choice % 256]) == 1:
                return
            with pytest.raises(exo.RequestError, match="leave room") as refusal:
                model.generate([1], max_tokens=model.context - 1)
            room = int(re.search(r"room for ([\d,]+)", str(refusal.value))[1].replace(",", ""))
            with steps_slowed():
                stream = model.stream(prompt, max_tokens=40, **GREEDY)
                stream.pause() if choice % 4 == 0 else (next(stream), stream.pause())
                with model.stream([2] * (room - 1), max_tokens=1, reuse=False) as crowding:
                    outputs = crowding._inner.inbox.follow()  # once its prompt is being read, it has memory
                    next(each for each in outputs if isinstance(each, Prefilled) and each.done)
            with stream:
                stream.resume()
                reply, plain = stream.result(), Plain(tiny_folder)
            assert reply.tokens == greedy(plain, 40, plain.extend(prompt)[-1])
            preemptions.append(reply.stats.preemptions)

        @rule(choice=choices)
        def save_and_restore(self, choice):
            cache, plain, *_ = entry = self.pick(choice)
            if plain.length:
                cache.save(tmp_path / "cache.safetensors")
                entry[0] = model.restore(tmp_path / "cache.safetensors")
                entry[2:] = self.next_logits(entry), set(range(plain.length)) - set(plain.positions)

        @invariant()
        def all_equal_their_references(self):
            for entry in self.entries:
                cache, plain, logits, unknown = entry
                if logits is None and plain.length - 1 in unknown:
                    with pytest.raises(exo.RequestError, match="holds no evicted token"):
                        cache.logits()
                    cache.rewind_to(plain.positions[-1] + 1)
                    plain.rewind(plain.length - plain.positions[-1] - 1)
                unknown.intersection_update(range(plain.length))
                assert_holds_the_same(cache, plain)
                if plain.length:
                    assert_close(cache.logits(), self.next_logits(entry))

    caches = Caches()  # the rule does preempt, whether or not a drawn sequence has it
    caches.prefill(length=17)
    caches.preempt_a_reply_that_shares_a_caches_rows(choice=1)
    caches.teardown()
    assert preemptions == [1]
    run_state_machine_as_test(Caches, settings=settings(max_examples=examples, stateful_step_count=14))
