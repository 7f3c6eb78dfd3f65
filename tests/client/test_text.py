"""Templates, end tokens, stop strings and bad requests, on a model that says what it is told to."""

import json

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.conformance.checkpoints import END, OTHER_END, START, THIRD_END, write_scripted

pytestmark = pytest.mark.ranks_in_threads

CONTEXT = 64
SUPPRESSED = 260  # the first piece
SCRIPTS = {
    "6": ["Banned"],
    "1": ["Hel", "lo", " world"],
    "2": [" Paris", b" \xf0\x9f", b"\x98", b"\x80\xe2\x82", b"\xac!"],
    "3": ["ends", END],
    "4": ["by config", OTHER_END, "no"],
    "5": ["by generation config", THIRD_END, "never"],
    "]": ["An", " answer"],
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("text") / "scripted", SCRIPTS, eos_token_id=OTHER_END)
    generation = {"eos_token_id": [THIRD_END], "bad_words_ids": [[ord("6"), SUPPRESSED]]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    with exo.load(folder, ranks=2, context=CONTEXT) as model:
        yield model


def streamed(model, prompt, **options):
    stream = model.stream(prompt, **options)
    text = "".join(chunk.text for chunk in stream)
    assert text == stream.result().text
    return text, stream.result().finish_reason


def test_there_is_exactly_one_start_token(model):
    chat = [{"role": "user", "content": "Hi"}]
    assert model.tokenize(chat) == [START, *b"[user]Hi[assistant]"]
    assert model.tokenize("Hi") == model.tokenize("<s>Hi") == [START, *b"Hi"]
    assert model.tokenize([1, 2]) == [1, 2]
    reply = model.generate(chat)
    assert (reply.text, reply.pieces, reply.usage.prompt_tokens) == ("An answer", ["An", " answer"], 20)


def test_content_may_come_in_parts(model):
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert model.tokenize([{"role": "user", "content": parts}]) == [START, *b"[user]Hi[assistant]"]


@pytest.mark.parametrize(("cue", "text"), [("3", "ends"), ("5", "by generation config")])
def test_any_end_token_ends_the_reply_unseen(model, cue, text):
    assert streamed(model, cue) == (text, "stop")
    assert len(model.generate(cue).tokens) == 1


def test_an_end_token_that_the_generation_config_corrects_ends_nothing(model):
    assert streamed(model, "4") == ("by config<end>no", "stop")


def test_end_tokens_can_be_ignored(model):
    assert streamed(model, "5", ignore_eos=True, max_tokens=3) == ("by generation config<eot>never", "length")


def test_the_last_rank_never_chooses_what_the_generation_config_bans(model):
    assert model.logits("6", positions=[-1]).argmax() == SUPPRESSED
    assert SUPPRESSED not in model.generate("6").tokens + model.prefill("6").generate().tokens


def test_an_answer_is_scored_and_traced_without_a_further_header(model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    ids = [START, *b"[user]Hi[assistant]Yes"]
    assert model.tokenize(chat) == model.trace(chat).tokens == model.prefill(chat).tokens == ids
    np.testing.assert_array_equal(model.score(chat), model.score(ids))


def test_a_stop_string_may_span_tokens(model):
    assert streamed(model, "1", stop=["lo wo"]) == ("Hel", "stop")
    assert streamed(model, "1", stop="Hel") == ("", "stop")


def test_a_partial_match_is_released_however_the_reply_ends(model):
    assert streamed(model, "1", stop=["world peace"]) == ("Hello world", "stop")
    assert streamed(model, "1", stop=["lo wo"], max_tokens=2) == ("Hello", "length")


def test_a_continuation_keeps_its_space_and_its_characters(model):
    chunks = [chunk.text for chunk in model.stream("2")]
    assert chunks == [" Paris", " ", "", "😀", "€!"]
    assert "".join(chunks) == model.detokenize(model.generate("2").tokens)
    assert streamed(model, "2", max_tokens=2) == (" Paris \ufffd", "length")


def test_a_reply_ends_with_the_context(model):
    for max_tokens in (None, 100_000):
        reply = model.generate([1] * 60, max_tokens=max_tokens, ignore_eos=True)
        assert (len(reply.tokens), reply.finish_reason) == (CONTEXT - 60, "length")
    assert len(model.logits([1] * CONTEXT)) == CONTEXT


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("x" * 100, {}, "101 tokens, but the context holds 64"),
        pytest.param("x" * 10**6, {}, r"at least [\d,]+ tokens, but the context holds 64", id="huge"),
        pytest.param(
            "x" * 10**7, {}, "10,000,000 characters, and the limit is 8,388,608", id="over the limit"
        ),
        ([1] * CONTEXT, {}, "64 tokens fill the context of 64"),
        ("", {}, "empty: it has 0 tokens"),
        ([], {}, "empty: it has 0 tokens"),
        ([1, 99_999], {}, r"99999 at position 1 .* from 0 to \d+"),
        ([-1], {}, "-1 at position 0"),
        ([1, 2**70], {}, "entry 1"),
        ([1.5], {}, "entry 0 must be a whole number, not 1.5"),
        (np.zeros((2, 2), int), {}, "a string, a list of token ids"),
        (None, {}, "a string, a list of token ids"),
        (["a", "b"], {}, "list of strings"),
        ("\ud800", {}, "surrogate"),
        ([{"content": "Hi"}], {}, "Message 0 must be like"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "content of message 0"),
        ([{"role": "user", "content": "", "extra": nested(100_000)}], {}, "too deeply nested"),
        ("1", {"max_tokens": -1}, "max_tokens must be a whole number from 1 .* not -1"),
        ("1", {"temperature": float("nan")}, "temperature"),
        ("1", {"top_p": 1.5}, "top_p must be a number from 0 to 1, not 1.5"),
        ("1", {"seed": -1}, "seed"),
        ("1", {"stop": [""]}, "stop string is empty"),
        ("1", {"temprature": 1}, "Did you mean 'temperature'"),
    ],
)
def test_a_bad_request_is_refused_and_harms_nothing(model, prompt, options, message):
    with pytest.raises(exo.RequestError, match=message):
        model.stream(prompt, **options).result()
    assert model.generate("1").text == "Hello world"


def test_bad_positions_and_ids_are_refused(model):
    with pytest.raises(exo.RequestError, match="Position 3 is outside the prompt, which has 3 tokens"):
        model.logits([1, 2, 3], positions=[3])
    with pytest.raises(exo.RequestError, match="Token id 99999"):
        model.detokenize([99_999])
