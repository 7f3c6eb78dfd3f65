"""The whole product on an engine with only the core: what needs no more works, and the rest is refused."""

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, WINDOWED, assert_close, cramped, greedy, ids
from tests.support.delays import started_together
from tests.support.engines import log_softmax, needs

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
pytestmark = [pytest.mark.ranks_in_threads, needs("tinygrad")]
PROMPT = ids(20)


@pytest.fixture(
    scope="class",
    params=[
        pytest.param("tinygrad", marks=exhaustive),
        pytest.param("mlx tinygrad", marks=slow),
        pytest.param("tinygrad mlx", marks=exhaustive),
    ],
)
def model(request, tiny_folder):
    with exo.load(tiny_folder, engine=request.param.split(), context=512) as model:
        yield model
        assert model.status == "ready"


@pytest.fixture
def plain(tiny_folder):
    return Plain(tiny_folder)


def expected(folder, prompt, count):
    plain = Plain(folder)
    return greedy(plain, count, plain.extend(prompt)[-1])


def own_layer(model):
    return next(rank.layers[0] for rank in model.ranks if rank.engine == "tinygrad")


REFUSED = {
    "capture": ("probes", lambda model, layer, **_: model.trace(PROMPT, layers=[layer])),
    "edit": ("probes", lambda model, layer, **_: model.generate(PROMPT, edits=[exo.Ablate(layer)])),
    "edit all": ("probes", lambda model, **_: model.logits(PROMPT, edits=[exo.Project("all", np.ones(64))])),
    "gradient": ("gradients", lambda model, **_: model.trace(PROMPT, gradient=exo.LogProb(5))),
    "weights": ("access to weights", lambda model, layer, **_: model.weights.query(layer)),
    "budget": ("cache access", lambda model, **_: model.generate(PROMPT, budget=exo.Budget("sinks", keep=8))),
    "keys": ("cache access", lambda cache, layer, **_: cache.keys(layer)),
    "norms": ("cache access", lambda cache, **_: cache.key_norms()),
    "attention": ("probes", lambda cache, layer, **_: cache.attention_received(layers=[layer])),
    "evict": ("cache access", lambda cache, **_: cache.evict([3])),
    "compress": ("cache access", lambda cache, **_: cache.compress("recent", keep=8)),
    "write": ("cache access", lambda cache, layer, **_: cache.write(layer, keys=np.zeros((2, 20, 16)))),
    "save": ("cache access", lambda cache, path, **_: cache.save(path)),
}


class TestOneLoad:
    def test_a_batch_shares_its_prefix(self, model, tiny_folder):
        prompts = [PROMPT + ids(3 + seed, seed) for seed in range(1, 4)]
        replies = model.map(prompts, max_tokens=4, progress=False, **GREEDY)
        assert [reply.tokens for reply in replies] == [expected(tiny_folder, prompt, 4) for prompt in prompts]
        assert model.generate([*PROMPT, 7], max_tokens=1).usage.cached_tokens == len(PROMPT)

    def test_scores_and_edited_logits(self, model, plain):
        logits = plain.extend(PROMPT)
        assert_close(model.score(PROMPT), log_softmax(logits)[range(19), PROMPT[1:]])
        steered = model.logits(PROMPT, edits=[exo.Steer(-1, np.ones(320), site="logits")])
        assert_close(steered, logits + 1)

    def test_a_held_cache_forks_rewinds_and_goes_on(self, model, plain):
        plain.extend(PROMPT[:15])
        with model.prefill(PROMPT) as cache, cache.fork() as fork:
            fork.rewind(5)
            assert_close(fork.logits(), plain.next_logits())
            assert fork.generate(max_tokens=3, **GREEDY).tokens == greedy(plain, 3)
            plain.rewind(3)
            assert_close(cache.extend([9]), plain.extend([*PROMPT[15:], 9])[-1])

    @pytest.mark.parametrize(("lacking", "ask"), REFUSED.values(), ids=REFUSED)
    def test_what_it_lacks_is_refused_with_an_engine_that_has_it(self, model, plain, tmp_path, lacking, ask):
        with model.prefill(PROMPT) as cache:
            with pytest.raises(exo.RequestError, match=rf"tinygrad engine has no {lacking} \(engine=.*'mlx'"):
                ask(model=model, cache=cache, layer=own_layer(model), path=tmp_path / "cache.safetensors")
            assert_close(cache.extend([9]), plain.extend([*PROMPT, 9])[-1])
        assert list(tmp_path.iterdir()) == []


@exhaustive
def test_the_layers_of_another_engine_can_still_be_read_and_edited(tiny_folder, plain):
    def ablated(site, layer, values, positions):
        return 0 * values if (site, layer) == ("mlp_output", 1) else None

    with exo.load(
        tiny_folder, engine=["tinygrad", "mlx", "tinygrad"], split=[1, 1, 2], name="sandwich"
    ) as model:
        assert list(model.trace(PROMPT).residual) == [1]
        cache = model.prefill(PROMPT, edits=[exo.Ablate(1, site="mlp_output")])
        assert_close(cache.logits(), plain.extend(PROMPT, ablated)[-1])
        assert_close(cache.keys(1), plain.keys(1))
        assert np.isnan(cache.attention_received()).all(axis=(1, 2)).tolist() == [True, False, True, True]


@exhaustive
@pytest.mark.parametrize("settings", [{}, WINDOWED])
def test_guesses_from_the_prompt_or_a_draft_change_no_token(tmp_path, settings):
    folder = checkpoints.write_random(tmp_path / "tiny", **settings)
    draft = checkpoints.write_random(tmp_path / "draft", layers=1)
    with exo.load(folder, engine="tinygrad", ranks=2, draft=draft, name="guessing") as model:
        for prompt in ([1, 2, 3] * 3, ids(4)):
            assert model.generate(prompt, max_tokens=24, **GREEDY).tokens == expected(folder, prompt, 24)


@exhaustive
def test_requests_that_do_not_fit_together_take_turns_since_none_can_be_swapped(tiny_folder):
    prompts = [ids(250, seed) for seed in range(3)]
    with cramped(tiny_folder, 512, engine="tinygrad", spare=2000) as model:
        streams = started_together(model, [(prompt, {"max_tokens": 10} | GREEDY) for prompt in prompts])
        replies = [stream.result() for stream in streams]
    assert [reply.tokens for reply in replies] == [expected(tiny_folder, prompt, 10) for prompt in prompts]
    assert [reply.stats.preemptions for reply in replies] == [0, 0, 0]


@exhaustive
def test_a_replacement_may_change_engines_but_a_saved_cache_needs_cache_access(tiny_folder, plain, tmp_path):
    path, options = tmp_path / "cache.safetensors", {"name": "replaced", "context": 512, "replace": True}
    model = exo.load(tiny_folder, engine="tinygrad", **options)
    chat = model.chat(max_tokens=2, **GREEDY)
    chat.send("Hello")
    exo.load(tiny_folder, engine="mlx", **options)
    assert len(chat.send("Again").tokens) == 2
    model.prefill(PROMPT).save(path)
    with exo.load(tiny_folder, engine=["mlx", "tinygrad"], **options) as mixed:
        with pytest.raises(
            exo.RequestError, match=r"cannot be restored.*tinygrad engine has no cache access"
        ):
            mixed.restore(path)
        assert_close(mixed.logits(PROMPT), plain.extend(PROMPT))
