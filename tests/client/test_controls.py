"""Penalties, a logit bias, choices, a regex, samples and continuations, on real ranks against NumPy."""

import re

import numpy as np
import pandas as pd
import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.checkpoints import START
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.requests import Echo, Echoed, TokenIds
from tests.support.delays import steps_slowed
from tests.support.engines import log_softmax, needs_cpu
from tests.support.losses import kill_rank
from tests.text.chat_formats import template

pytestmark = pytest.mark.ranks_in_threads

PROMPT = [START, *b"The quick brown fox jumps over the lazy dog, again and again."]
HI = [{"role": "user", "content": "Hi"}]
# A few tokens far ahead of the rest, so that the reply repeats itself, and lookup has guesses.
BIAS = {ord("a"): 12.0, ord("g"): 11.0, ord("i"): 11.5, ord("n"): 10.0}
PENALISED = {"logit_bias": BIAS, "presence_penalty": 1.5, "frequency_penalty": 0.4, "ignore_eos": True}


@pytest.fixture(scope="module", params=["mlx", pytest.param("cpu cpu", marks=needs_cpu)])
def model(request, tiny_folder):
    with exo.load(tiny_folder, engine=request.param.split(), name="controls") as model:
        yield model


def penalised(folder, count):
    """The greedy reply by OpenAI's formula, and its logprobs."""
    plain, tokens, logprobs = Plain(folder), [], []
    logits = plain.extend(PROMPT)[-1]
    for _ in range(count):
        counts = np.bincount(tokens, minlength=len(logits))
        bias = np.array([BIAS.get(token, 0) for token in range(len(logits))])
        tokens.append(int(np.argmax(logits + bias - 0.4 * counts - 1.5 * (counts > 0))))
        logprobs.append(log_softmax(logits[None])[0, tokens[-1]])
        logits = plain.extend(tokens[-1:])[-1]
    return tokens, logprobs


def scores_of(folder, ids):
    """The logprobs after each token but the last, [tokens - 1, vocab], and those of the tokens that came."""
    logprobs = log_softmax(Plain(folder).extend(ids[:-1]))
    return logprobs, logprobs[np.arange(len(ids) - 1), ids[1:]]


def test_penalties_count_the_reply_alone_and_change_no_logprob(model, tiny_folder):
    tokens, logprobs = penalised(tiny_folder, 60)
    reply = model.generate(PROMPT, max_tokens=60, **PENALISED)
    assert reply.tokens == tokens
    assert reply.tokens != model.generate(PROMPT, max_tokens=60, logit_bias=BIAS, ignore_eos=True).tokens
    np.testing.assert_allclose(reply.logprobs, logprobs, atol=1e-3)
    with model.prefill(PROMPT) as cache:
        assert cache.generate(max_tokens=60, **PENALISED).tokens == tokens


def test_penalties_go_on_counting_after_a_rank_is_lost(tiny_folder):
    with exo.load(tiny_folder, engine="mlx", name="lost") as model:
        with steps_slowed():
            stream = model.stream(PROMPT, max_tokens=150, speculate=False, **PENALISED)
            for _ in range(3):
                next(stream)
            kill_rank(model)
        with pytest.warns(exo.RestartWarning):
            reply = stream.result()
    assert reply.tokens == penalised(tiny_folder, 150)[0]


def test_a_bias_names_tokens_by_id_or_by_text(model):
    for bias in ({"z": 100}, {np.int64(ord("z")): 100.0}):
        assert model.generate(PROMPT, max_tokens=3, logit_bias=bias).text == "zzz"
    likeliest = model.generate(PROMPT, max_tokens=1, top_logprobs=2).top_logprobs[0]
    banned = model.generate(PROMPT, max_tokens=1, logit_bias={likeliest[0].token: -100}, ignore_eos=True)
    assert banned.tokens == [likeliest[1].token]


def test_a_top_k_of_minus_one_is_no_limit(model):
    options = {"max_tokens": 12, "temperature": 2, "seed": 1, "ignore_eos": True}
    unlimited, none, few = (model.generate(PROMPT, top_k=k, **options).tokens for k in (-1, 0, 2))
    assert unlimited == none != few


@pytest.mark.parametrize("prompt", [PROMPT, HI], ids=["raw", "chat"])
def test_the_answer_is_exactly_one_of_the_choices(model, prompt):
    choices = ["yes", " no", '"so"', "a/b|c\\", "\nü.*", "<think>", "x </s> y"]
    first_bytes = {each.encode()[0]: 30 for each in choices}  # so that a few samples find them all
    replies = model.sample(prompt, n=60, seed=0, temperature=20, choices=choices, logit_bias=first_bytes)
    assert {(reply.text, reply.finish_reason) for reply in replies} == {(each, "stop") for each in choices}


@pytest.mark.parametrize("regex", [r"[0-9]{3}-[a-f/]{2,4}", re.compile("^(yes|no)$", re.IGNORECASE)])
def test_the_answer_matches_the_regex(model, regex):
    texts = {reply.text for reply in model.sample(HI, n=6, seed=0, temperature=5, regex=regex)}
    assert len(texts) > 2
    assert all(re.fullmatch(regex, text) for text in texts)


def test_a_begun_answer_goes_on_with_a_choice(model):
    begun = [*HI, {"role": "assistant", "content": "It is "}]
    reply = model.generate(begun, continue_final_message=True, choices=["red", "blue"])
    ids = model.tokenize(begun, continue_final_message=True)
    assert model.detokenize(ids).endswith("[assistant]It is ")
    assert (reply.text in ("red", "blue"), reply.usage.prompt_tokens) == (True, len(ids))


def test_a_saved_chat_keeps_its_bias_and_its_regex(model, tmp_path):
    model.chat(logit_bias={ord("Q"): 100}, regex=re.compile("[a-z]{2}", re.IGNORECASE)).save(
        tmp_path / "chat"
    )
    assert model.open_chat(tmp_path / "chat").send("Hi").text == "QQ"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logit_bias": {"13": 1}}, "could be an id or a text"),
        ({"logit_bias": {"ab": 1}}, r"'ab' is 2: 'a' \(97\), 'b' \(98\)"),
        ({"logit_bias": {320: 1}}, "ids run from 0 to 319"),
        ({"logit_bias": {97: 1, "a": 2}}, "twice"),
        ({"logit_bias": {97: float("nan")}}, "Each value of logit_bias"),
        ({"logit_bias": [97]}, "logit_bias must be like"),
        ({"choices": "yes"}, "must be a list"),
        ({"choices": ["yes", ""]}, "none of them empty"),
        ({"choices": ["yes"], "regex": "no"}, "regex and choices each decide"),
        ({"choices": ["yes"], "stop": "e"}, "cannot go with stop"),
        ({"regex": "("}, "The regex cannot be followed: unclosed group$"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": "a\\"}, "escapes nothing"),
        ({"reasoning_effort": "high"}, "works through the chat template"),
    ],
)
def test_what_cannot_be_honoured_is_refused(model, options, message):
    with pytest.raises(exo.RequestError, match=message):
        model.generate(PROMPT, max_tokens=4, **options)


@pytest.mark.parametrize("prompt", [PROMPT[:8], PROMPT], ids=["short", "long"])
def test_samples_have_seeds_in_a_row_and_read_their_prompt_once(model, prompt):
    options = {"max_tokens": 6, "temperature": 1.5, "ignore_eos": True}
    model.clear_prefixes()
    replies = model.sample(prompt, n=4, seed=2**64 - 2, **options)
    assert [reply.seed for reply in replies] == [2**64 - 2, 2**64 - 1, 0, 1]
    assert sorted(reply.usage.cached_tokens for reply in replies) == [0, *[len(prompt) - 1] * 3]
    for reply in replies:
        assert model.generate(prompt, seed=reply.seed, reuse=False, **options).tokens == reply.tokens


def test_a_continuation_has_the_logprobs_of_its_own_tokens(model, tiny_folder):
    texts = [" Yes", " Yet more", "!", " Yes"]
    expected = [scores_of(tiny_folder, [*PROMPT, *text.encode()])[1][len(PROMPT) - 1 :] for text in texts]
    model.clear_prefixes()
    np.testing.assert_allclose(
        model.score(PROMPT, continuation=texts[0], reuse=False), expected[0], atol=1e-3
    )
    assert not model.caches()
    for found, wanted in zip(model.map_score([PROMPT] * 4, continuation=texts), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-3)
    assert model.generate(PROMPT, max_tokens=1).usage.cached_tokens == len(PROMPT) - 1
    np.testing.assert_allclose(
        model.score([5], continuation=[6, 7]), scores_of(tiny_folder, [5, 6, 7])[1], atol=1e-3
    )
    with pytest.raises(exo.RequestError, match="continuation is empty"):
        model.score(PROMPT, continuation="")


def test_a_column_has_a_continuation_for_each_prompt(model):
    table = pd.DataFrame({"prompt": ["One", "Two"], "label": [97, 98]})
    expected = [model.score(prompt, continuation=[label]) for prompt, label in table.itertuples(index=False)]
    np.testing.assert_allclose(model.map_score(table.prompt, continuation=table.label), expected, atol=1e-4)
    with pytest.raises(exo.RequestError, match=r"continuation\[1\] is None"):
        model.map_score(table.prompt, continuation=["a", None])


def test_after_messages_a_continuation_stands_where_the_reply_would(tmp_path):
    folder = checkpoints.write_random(tmp_path / "thinker")
    switch = "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
    checkpoints.write_tokenizer(folder, template=template(opening=switch))
    answered = [*HI, {"role": "assistant", "content": "Hello"}]
    with exo.load(folder, engine="mlx") as model:
        with pytest.raises(exo.RequestError, match="Pass thinking=False"):
            model.score(HI, continuation="Yes")
        for messages, thinking in ((HI, False), (HI, True), (answered, False)):
            ids = model.generate(messages, max_tokens=1, thinking=thinking).record["prompt_ids"]
            expected = scores_of(folder, [*ids, *b"Yes"])[1][-3:]
            found = model.score(messages, continuation="Yes", thinking=thinking)
            np.testing.assert_allclose(found, expected, atol=1e-3)
        model.map_score([HI], continuation="Yes", thinking=False, checkpoint=tmp_path / "scores")
        with pytest.raises(exo.RequestError, match="differ from this map's in: thinking"):
            model.map_score([HI], continuation="Yes", thinking=True, checkpoint=tmp_path / "scores")


def test_a_checkpoint_takes_only_what_a_second_run_can_match(model, tiny_folder, tmp_path):
    with pytest.raises(exo.RequestError, match="pass a seed"):
        model.sample(PROMPT, n=2, max_tokens=1, checkpoint=tmp_path / "run")
    model.map([PROMPT], choices=["a"], checkpoint=tmp_path / "run")
    engines = [rank.engine for rank in model.ranks]
    with (
        exo.load(tiny_folder, engine=engines, context=100) as short,
        pytest.raises(exo.RequestError, match="context"),
    ):
        short.map([PROMPT], choices=["a"], checkpoint=tmp_path / "run")


def test_a_continuation_is_the_reply_for_edits(model):
    edits = [exo.Steer(1, np.linspace(-3, 3, 64), positions="reply")]
    reply = model.generate(PROMPT, max_tokens=5, ignore_eos=True, edits=edits)
    scores = model.score(PROMPT, continuation=reply.tokens, edits=edits)
    np.testing.assert_allclose(scores, reply.logprobs, atol=1e-3)
    assert np.abs(scores - model.score(PROMPT, continuation=reply.tokens))[1:].min() > 0.01


def check_echoes(model, folder, prompts, count=3):
    """Returns how many tokens of each came from a prefix."""
    cached = []
    for ids in prompts:
        echoed = inner(model).ask(Echo(TokenIds(tuple(ids)), count), Echoed)
        logprobs, own = scores_of(folder, ids)
        likeliest = np.argsort(-logprobs)[:, :count]
        assert echoed.alternatives.raw().tolist() == likeliest.tolist()
        expected = np.column_stack([own, np.take_along_axis(logprobs, likeliest, -1)])
        np.testing.assert_allclose(echoed.logprobs.raw(), expected, atol=1e-3)
        cached.append(echoed.cached)
    return cached


def test_an_echo_reuses_only_rows_whose_logprobs_are_known(model, tiny_folder):
    model.clear_prefixes()
    model.generate([*PROMPT, *b" Then"], max_tokens=1)  # a prefix without logprobs
    prompts, shared = [[*PROMPT, *end] for end in (b" Yes", b"!", b" Yes", b" Then", b"")], len(PROMPT)
    assert check_echoes(model, tiny_folder, prompts) == [0, shared - 1, shared + 2, shared, shared - 2]
    assert check_echoes(model, tiny_folder, prompts[:1], count=1) == [0]
    assert check_echoes(model, tiny_folder, prompts[:1], count=0) == [0]


def test_an_echo_is_right_beyond_a_sliding_window(tmp_path):
    layers = ["sliding_attention", "full_attention"] * 2
    folder = checkpoints.write_random(tmp_path / "windowed", layer_types=layers, sliding_window=16)
    with exo.load(folder, engine="mlx") as model:
        check_echoes(model, folder, [PROMPT[:12], PROMPT, [*PROMPT, *b" Yes"], PROMPT])
        assert model.generate(PROMPT, max_tokens=1).usage.cached_tokens == len(PROMPT) - 1
