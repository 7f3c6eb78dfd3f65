"""Requests with adapters, against plain models that have the updates merged into their weights."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import exo_jupyter as exo
from exo_jupyter.client.chat.chat import check_branch
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.rank.llm.scheduling.draft_cost import DraftCost, Pace
from tests.support import loras
from tests.support.engines import needs_cpu
from tests.support.losses import lose_rank

pytestmark = [
    pytest.mark.ranks_in_threads,
    pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning"),
    needs_cpu,
]

PROMPT = list(range(40, 120))
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}
CHOICES = ["pirate", False, "poet"]
exhaustive = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def adapters(root, tiny_folder):
    return {
        "pirate": loras.write_peft(root / "pirate", tiny_folder, seed=1),
        "poet": loras.write_mlx(root / "poet", tiny_folder, seed=2),
    }


@pytest.fixture(scope="module")
def merged(root, tiny_folder):
    """The folder that each choice of an adapter amounts to."""
    seeds = {"pirate": 1, "poet": 2}
    return {False: tiny_folder} | {
        name: loras.merged(root / f"{name}d", tiny_folder, seeds[name]) for name in seeds
    }


@pytest.fixture(scope="module")
def model(tiny_folder, adapters):
    with exo.load(tiny_folder, adapters=adapters, engine=["cpu", "mlx"], restarts=9) as model:
        yield model


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


def greedy(folder, prompt, count=GREEDY["max_tokens"]):
    plain, tokens = Plain(folder), []
    for _ in range(count):
        tokens.append(int(plain.extend(tokens[-1:] or prompt)[-1].argmax()))
    return tokens


def seen_by(folder, prompt):
    seen = {}
    Plain(folder).extend(prompt, lambda site, layer, values, _: seen.update({(site, layer): values}))
    return seen


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_each_request_has_its_own(model, merged):
    expected = [greedy(merged[each], PROMPT) for each in CHOICES]
    assert len(set(map(tuple, expected))) == 3
    replies = model.map([PROMPT] * 6, adapter=CHOICES * 2, **GREEDY)
    assert [reply.tokens for reply in replies] == expected * 2
    for choice, scores in zip(CHOICES, model.map_score([PROMPT] * 3, adapter=CHOICES), strict=True):
        logits = Plain(merged[choice]).extend(PROMPT)
        assert_close(model.logits(PROMPT, adapter=choice), logits)
        assert_close(scores, log_softmax(logits)[range(len(PROMPT) - 1), PROMPT[1:]])
        assert_close(model.score(PROMPT, adapter=choice), scores)
        assert_close(model.trace(PROMPT, adapter=choice).lens(tokens=[7]).logits[-1, :, 0], logits[:, 7])


def test_each_request_runs_with_its_own_adapter_and_by_default_with_none(model, merged):
    assert_each_request_has_its_own(model, merged)
    assert_close(model.logits(PROMPT), Plain(merged[False]).extend(PROMPT))


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"engine": "cpu", "strategy": "tensor", "ranks": 2}, marks=pytest.mark.slow),
        pytest.param({"engine": "cpu", "split": [1, 2, 1]}, marks=exhaustive),
        pytest.param({"engine": "mlx"}, marks=exhaustive),
        pytest.param(
            {"engine": "mlx", "strategy": "tensor", "ranks": 2},
            marks=[exhaustive, pytest.mark.ranks_in_processes],
        ),
    ],
    ids=str,
)
def test_the_split_and_the_engine_do_not_show(options, tiny_folder, adapters, merged):
    with exo.load(tiny_folder, adapters=adapters, name="split", **options) as model:
        assert_each_request_has_its_own(model, merged)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, **choice: model.generate(PROMPT, **choice),
        lambda model, **choice: model.chat(**choice).send("Hi"),
        lambda model, **choice: model.logits(PROMPT, **choice),
        lambda model, **choice: model.score(PROMPT, **choice),
        lambda model, **choice: model.trace(PROMPT, **choice),
        lambda model, **choice: model.prefill(PROMPT, **choice),
        lambda model, **choice: model.unembed(np.ones(64), **choice),
        lambda model, **choice: model.weights.with_adapter(**choice),
        lambda model, **choice: exo.compare(model, model, [PROMPT], **choice),
    ],
)
def test_an_unknown_adapter_is_refused_with_the_known_ones(model, call):
    with pytest.raises(exo.RequestError, match=r"no adapter 'parrot'. Its adapters are 'pirate', 'poet'"):
        call(model, adapter="parrot")
    for bad in (True, "", 0):
        with pytest.raises(exo.RequestError, match="adapter must be one of the names"):
            call(model, adapter=bad)


def test_a_prefix_serves_only_the_adapter_that_made_it(model, merged):
    model.clear_prefixes()
    for cached in (0, len(PROMPT) - 1):
        for choice in CHOICES:
            reply = model.generate(PROMPT, adapter=choice, **GREEDY)
            assert (reply.usage.cached_tokens, reply.tokens) == (cached, greedy(merged[choice], PROMPT))


def test_held_caches_and_running_prompts_lend_only_to_their_adapter(model):
    def cached(choice):
        model.clear_prefixes()
        return model.generate(PROMPT, adapter=choice, max_tokens=1).usage.cached_tokens

    model.clear_prefixes()
    with model.prefill(PROMPT, adapter="pirate"):
        assert list(map(cached, CHOICES)) == [len(PROMPT) - 1, 0, 0]
    model.clear_prefixes()
    stream = model.stream(PROMPT, adapter="poet", ignore_eos=True)
    next(stream)
    stream.pause()
    assert list(map(cached, CHOICES)) == [0, 0, len(PROMPT) - 1]
    stream.cancel()


def test_a_cache_goes_on_with_its_adapter(model, merged):
    plain = Plain(merged["pirate"])
    plain.extend(PROMPT)
    with model.prefill(PROMPT, adapter="pirate") as first, first.fork() as cache:
        assert (cache.adapter, "with 'pirate'" in repr(cache)) == ("pirate", True)
        assert_close(cache.extend([5, 6], all_logits=True), plain.extend([5, 6]))
        reply = cache.generate(**GREEDY)
        assert reply.tokens == greedy(merged["pirate"], plain.history)
        logits = plain.extend(reply.tokens)
        cache.rewind(1)  # so that its last token is read again
        assert_close(cache.logits(), logits[-2])
        trace = cache.trace(reply.tokens[-1:])
        assert trace.adapter == "pirate"
        assert_close(trace.logits[0], logits[-1])
        attention = seen_by(merged["pirate"], PROMPT)["attention", 3]
        assert_close(first.attention_received([3])[0], attention.sum(axis=1))


@pytest.mark.parametrize(("own", "other"), [("pirate", "poet"), ("pirate", False), (False, "poet")])
def test_a_cache_refuses_another_adapter(model, own, other):
    with model.prefill(PROMPT, adapter=own) as cache:
        for call in (cache.generate, lambda **choice: cache.trace([5], **choice)):
            with pytest.raises(exo.RequestError, match=rf"model.prefill\(cache.tokens, adapter={other!r}\)"):
                call(adapter=other)
        assert len(cache.generate(adapter=own, **GREEDY).tokens) == len(cache) - len(PROMPT) == 6


@pytest.mark.slow
def test_caches_and_replies_keep_their_adapters_through_a_lost_rank(model, merged):
    with model.prefill(PROMPT, adapter="poet") as first, first.fork() as fork:
        stream = model.stream(PROMPT, adapter="pirate", **GREEDY | {"max_tokens": None})
        next(stream)
        stream.pause()
        lose_rank(model, 1)
        for cache in (first, fork):
            assert_close(cache.extend([5]), Plain(merged["poet"]).extend([*PROMPT, 5])[-1])
        stream.resume()
        count = len(inner(stream).so_far().tokens) + 6
        while len(inner(stream).so_far().tokens) < count:
            next(stream)
        stream.cancel()
    reply = stream.result()
    logits = Plain(merged["pirate"]).extend([*PROMPT, *reply.tokens[:-1]])[len(PROMPT) - 1 :]
    assert_close(reply.logprobs, log_softmax(logits)[range(len(logits)), reply.tokens])


def test_files_and_records_name_their_adapters_by_digest(model, merged, adapters, tiny_folder, tmp_path):
    for choice in CHOICES:
        with model.prefill(PROMPT, adapter=choice) as cache:
            cache.save(tmp_path / str(choice))
    # Here the poet has the pirate's name, and the pirate is missing.
    with exo.load(tiny_folder, name="other", adapters={"pirate": adapters["poet"]}) as other:
        with pytest.raises(
            exo.RequestError, match=f"made with the adapter {adapters['pirate']}, and 'other'"
        ):
            other.restore(tmp_path / "pirate")
        caches = {choice: other.restore(tmp_path / str(choice)) for choice in ("poet", False)}
        reply = model.generate(PROMPT, adapter="poet", **GREEDY)
        with pytest.warns(exo.ReplayWarning, match="in: engine"):
            assert other.replay(reply.record).tokens == greedy(merged["poet"], PROMPT)
        assert [cache.adapter for cache in caches.values()] == ["pirate", None]
        for choice, cache in caches.items():
            assert_close(cache.extend([5]), Plain(merged[choice]).extend([*PROMPT, 5])[-1])


def test_a_stored_file_with_an_adapter_still_opens(model, merged):
    with model.restore(Path(__file__).parents[1] / "fixtures" / "cache-v2-adapter.safetensors") as cache:
        assert cache.adapter == "pirate"
        assert_close(cache.extend([9]), Plain(merged["pirate"]).extend([5, 6, 7, 9])[-1])


def test_continuations_are_scored_from_their_own_adapters_prefix(model, merged):
    for choice in CHOICES * 2:
        expected = log_softmax(Plain(merged[choice]).extend([*PROMPT, 5]))[[-2, -1], [5, 6]]
        assert_close(model.score(PROMPT, continuation=[5, 6], adapter=choice), expected)


def test_an_answer_is_not_branched_with_another_adapter(model):
    chat = model.chat(adapter="pirate", **GREEDY)
    chat.send("Hi")
    check_branch(chat, 1)
    chat.options["adapter"] = "poet"
    with pytest.raises(exo.RequestError, match="chat's adapter changed"):
        check_branch(chat, 1)


def test_a_chat_that_changes_its_adapter_reads_its_history_again(model, merged, tmp_path):
    model.clear_prefixes()
    chat = model.chat(adapter="pirate", **GREEDY)
    chat.send("Tell me of the sea.")
    assert chat.cache.adapter == "pirate"
    reply = chat.send("And again.", adapter="poet")
    assert reply.usage.cached_tokens == 0
    assert reply.tokens == greedy(merged["poet"], chat.cache.tokens[: reply.usage.prompt_tokens])
    assert chat.cache.adapter == "poet"
    assert chat.send("Once more.").usage.cached_tokens > len("Tell me of the sea.")
    chat.save(tmp_path / "chat")
    digests = [
        each["adapter_digest"] for each in json.loads((tmp_path / "chat").read_text())["answers"].values()
    ]
    assert digests == [model.adapters[name].digest for name in ("pirate", "poet", "pirate")]


def test_a_trace_runs_again_with_its_adapter(model, merged):
    seen, plain = seen_by(merged["pirate"], PROMPT), Plain(merged["pirate"])
    reply = model.generate(PROMPT, adapter="pirate", capture=["heads"], max_tokens=1)
    for trace in (model.trace(PROMPT, adapter="pirate", capture=["heads"]), reply.trace):
        assert_close(trace.heads[2][: len(PROMPT)], seen["heads", 2])
        lens = trace.lens(tokens=[7, 9]).logits[1, : len(PROMPT)]
        assert_close(lens, plain.unembed(seen["residual", 1])[:, [7, 9]])


def test_attribution_goes_through_the_adapted_projections_and_head(model, merged):
    seen, weights = seen_by(merged["poet"], PROMPT), load_file(merged["poet"] / "model.safetensors")
    last = seen["residual", 3][-1]
    direction = weights["lm_head.weight"][7] / np.sqrt(np.mean(last**2) + 1e-5)
    outputs = (weights[f"model.layers.{n}.self_attn.o_proj.weight"] for n in range(4))
    heads = [
        (seen["heads", n][-1] * (direction @ each).reshape(4, 16)).sum(1) for n, each in enumerate(outputs)
    ]
    parts = model.trace(PROMPT, adapter="poet").attribute(7)
    assert_close(parts.heads, heads)
    assert_close(parts.total, direction @ last)


def test_weights_have_the_adapter_that_is_asked_for(model, merged):
    for choice in CHOICES:
        weights, stored = model.weights.with_adapter(choice), load_file(merged[choice] / "model.safetensors")
        assert_close(weights.unembedding, stored["lm_head.weight"])
        assert_close(weights.mlp_output(0), stored["model.layers.0.mlp.down_proj.weight"].T)


def test_a_harvest_does_not_mix_adapters(model, merged, tmp_path):
    found = model.harvest([PROMPT], layers=[2], to=tmp_path, adapter="poet")
    assert_close(found[2], seen_by(merged["poet"], PROMPT)["residual", 2])
    for other in ("pirate", None):
        with pytest.raises(exo.RequestError, match="adapter"):
            model.harvest([PROMPT, PROMPT], layers=[2], to=tmp_path, adapter=other)
    assert model.harvest([PROMPT, PROMPT], layers=[2], to=tmp_path, adapter="poet").n_texts == 2


def test_a_model_is_compared_with_its_own_adapter(model, merged):
    base, tuned = (log_softmax(Plain(merged[each]).extend(PROMPT)) for each in (False, "pirate"))
    comparison = exo.compare(model, model, [PROMPT], adapter="pirate")
    assert_close(comparison.kl[0], (np.exp(base) * (base - tuned)).sum(1))
    assert "'tiny + pirate' with 'tiny'" in repr(comparison)


def test_a_gradient_is_that_of_the_adapted_model(tiny_folder, adapters, merged):
    with exo.load(tiny_folder, adapters=adapters, engine="mlx", ranks=2, name="gradients") as model:
        trace = model.trace(PROMPT[:9], adapter="pirate", capture=["residual"], gradient=exo.LogitDiff(7, 9))
    step = 1e-5 * np.random.default_rng(0).normal(size=(9, 64))

    def metric(sign):
        def nudge(site, layer, values, _):
            return values + sign * step if (site, layer) == ("residual", 0) else None

        return Plain(merged["pirate"]).extend(PROMPT[:9], nudge)[-1, [7, 9]] @ [1, -1]

    slope = (trace.gradients.residual[0] * step).sum()
    assert slope == pytest.approx((metric(1) - metric(-1)) / 2, rel=1e-3)


def test_a_draft_changes_no_reply_of_an_adapter(tiny_folder, adapters, merged, monkeypatch):
    monkeypatch.setattr(DraftCost, "pace", lambda _, streams, depth: Pace(1e4, streams))  # so it always pays
    monkeypatch.setattr(DraftCost, "observe", lambda *_: None)
    with exo.load(tiny_folder, adapters=adapters, draft=merged["pirate"], name="drafted") as model:
        for choice in CHOICES:
            reply = model.generate(PROMPT, adapter=choice, **GREEDY | {"max_tokens": 20})
            assert reply.tokens == greedy(merged[choice], PROMPT, 20)
            assert (
                reply.stats.accepted > 5 if choice == "pirate" else reply.stats.drafted > reply.stats.accepted
            )
