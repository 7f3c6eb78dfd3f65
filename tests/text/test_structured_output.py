"""Which replies a schema lets through."""

import json
import re
import socket

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from exo_jupyter.config.schema_limits import MAX_OPTIONAL_PROPERTIES
from exo_jupyter.conformance.checkpoints import END
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Constraint
from exo_jupyter.text import structured_output
from exo_jupyter.text.structured_output import GrammarCompiler
from exo_jupyter.text.vocabulary import Vocabulary
from tests.support.schemas import optional
from tests.text.chat_formats import QUESTION, SAMPLES, TOOLS, read, template, turn_of, vocabulary_of, writing

SCHEMA = {
    "type": "object",
    "properties": {
        "say": {"type": "string", "maxLength": 30},
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["say", "n"],
    "additionalProperties": False,
}
ANSWER = '{"say": "</think><tool_call><|end|>", "n": 1}'
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
FINAL = "<|channel|>final<|message|>"


def matcher_of(vocabulary, schema, turn):
    compiler = GrammarCompiler(vocabulary, [END])
    return compiler.matcher(compiler.grammar(Constraint("schema", json.dumps(schema)), turn))


def allowed_by(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.allowed, np.uint8), bitorder="little"))


def accepts(vocabulary, turn, *pieces):
    """A piece that is a token's whole text is that token; any other is spelt out in bytes."""
    matcher = matcher_of(vocabulary, SCHEMA, turn)
    for piece in pieces:
        for token in [vocabulary.added[piece]] if piece in vocabulary.added else piece.encode():
            if token not in allowed_by(matcher):
                return False
            matcher.consume(token)
    return "whole" if matcher.is_complete else "so far"


@pytest.mark.parametrize("opening", ["", "{# <think> #}"], ids=["plain", "thinking"])
@pytest.mark.parametrize(
    ("option", "text", "answers"),
    [
        ("choices", '["yes", "no", " so"]', {"yes", "no", " so"}),
        ("regex", " ?yes", {"yes", " yes"}),
        ("schema", '{"type": "boolean"}', {"true", "false"}),
    ],
)
def test_with_sentencepiece_an_answer_may_begin_with_its_usual_token(opening, option, text, answers):
    symbols = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "\n", "▁yes", "▁true"]
    backend = Tokenizer(models.BPE({each: n for n, each in enumerate(symbols)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    source = template(opening=opening)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=source)
    vocabulary = Vocabulary(tokenizer, len(symbols))
    compiler, chance, found = GrammarCompiler(vocabulary, [0]), np.random.default_rng(0), set()
    grammar = compiler.grammar(Constraint(option, text), turn_of(vocabulary))
    assert {symbols.index("▁yes"), symbols.index("▁true")} & set(allowed_by(compiler.matcher(grammar)))
    for _ in range(80):
        matcher, tokens = compiler.matcher(grammar), []
        while not matcher.is_complete:
            tokens.append(int(chance.choice([t for t in allowed_by(matcher) if symbols[t] != "<0x3C>"])))
            matcher.consume(tokens[-1])
        found.add(vocabulary.decode(tokens))
    assert found == answers


@pytest.mark.parametrize("said", ["a </s> b", "the <|tag|> tag"])
def test_an_answer_may_spell_a_special_token(said):
    vocabulary = vocabulary_of(template(), ["<|tag|>"])
    compiler = GrammarCompiler(vocabulary, [END])
    for constraint, text in (
        (Constraint("choices", json.dumps([said])), said),
        (Constraint("regex", re.escape(said).replace("\\ ", " ")), said),
        (Constraint("schema", json.dumps({"const": said})), json.dumps(said)),
    ):
        matcher = compiler.matcher(compiler.grammar(constraint, turn_of(vocabulary)))
        for byte in text.encode():
            assert allowed_by(matcher).tolist() == [byte]
            matcher.consume(byte)
        assert matcher.is_complete


def test_an_end_token_that_a_pattern_spells_in_disguise_is_no_end():
    compiler = GrammarCompiler(vocabulary_of(template()), [END])
    with pytest.raises(RequestError, match="cannot be followed"):
        compiler.matcher(compiler.grammar(Constraint("regex", "[<]/s[>]!"), None))


def test_any_walk_through_the_allowed_tokens_is_valid():
    vocabulary, random = vocabulary_of(template()), np.random.default_rng(0)
    for _ in range(30):
        matcher, tokens = matcher_of(vocabulary, SCHEMA, turn_of(vocabulary)), []
        while not matcher.is_complete:
            tokens.append(int(random.choice(allowed_by(matcher))))
            matcher.consume(tokens[-1])
        jsonschema.validate(json.loads(vocabulary.decode(tokens)), SCHEMA)


def test_whitespace_is_bounded_whatever_the_schema_asks(monkeypatch):
    monkeypatch.setitem(SCHEMA, "x-guidance", {"whitespace_flexible": True})
    vocabulary = vocabulary_of(template())
    assert accepts(vocabulary, None, ' {"say":"", "n": 1}') == "whole"
    assert not accepts(vocabulary, None, '{"say":  ')
    assert not accepts(vocabulary, None, "{\n")


@pytest.mark.parametrize("kind", ["spelt", "added", "special"])
def test_reasoning_is_free_and_the_answer_is_not(kind):
    markers = [] if kind == "spelt" else ["<think>", "</think>"]
    vocabulary = vocabulary_of(
        template(opening="{% if enable_thinking %}<think>{% endif %}"), markers, special=kind == "special"
    )
    on, default, off = (turn_of(vocabulary, thinking=thinking) for thinking in (True, None, False))
    assert accepts(vocabulary, on, "any {\n<thing", "</think>", "\n\n", ANSWER) == "whole"
    assert accepts(vocabulary, on, "</think>", ANSWER) == "whole"
    assert accepts(vocabulary, default, "<think>", "a", "</think>", ANSWER) == "whole"
    assert accepts(vocabulary, default, ANSWER) == accepts(vocabulary, off, ANSWER) == "whole"
    assert not accepts(vocabulary, on, "a", "</think>", "Sure")
    assert not accepts(vocabulary, on, "a</think>Sure")
    assert not accepts(vocabulary, on, "a", "</s>")
    assert not accepts(vocabulary, off, "<think>")
    assert read(on.reply_format().reader(verbatim=True), f"a</think>\n\n{ANSWER}") == (ANSWER, "a", [])


def test_harmony_answers_in_its_final_channel_or_calls():
    vocabulary = vocabulary_of(template(writing("Harmony")), HARMONY, "gpt_oss")
    turn = turn_of(vocabulary, tools=TOOLS)
    thought = [
        "<|channel|>",
        "analysis",
        "<|message|>",
        "Hmm",
        "<|end|>",
        "<|start|>",
        "assistant",
        "<|channel|>",
    ]
    assert accepts(vocabulary, turn, *thought, "final", "<|message|>", ANSWER) == "whole"
    assert accepts(vocabulary, turn, *thought, "commentary to=functions.weather ", "<|constrain|>")
    assert not accepts(vocabulary, turn, *thought, "commentary", "<|message|>")
    assert read(turn.reply_format().reader(verbatim=True), FINAL + ANSWER) == (ANSWER, "", [])


def test_with_tools_the_model_calls_or_answers():
    vocabulary = vocabulary_of(template(writing("Hermes")), ["<tool_call>"])
    turn = turn_of(vocabulary, tools=TOOLS)
    assert accepts(vocabulary, turn, "<tool_call>")
    assert not accepts(vocabulary, turn, "Let me")
    assert read(turn.reply_format().reader(verbatim=True), ANSWER) == (ANSWER, "", [])
    assert len(read(turn.reply_format().reader(verbatim=True), SAMPLES["Hermes"].raw * 2)[2]) == 2
    assert (
        "names no tool"
        in read(turn.reply_format().reader(verbatim=True), "<tool_call>[]</tool_call>")[2][0].error
    )


def test_a_token_inside_a_marker_is_allowed_as_that_token():
    vocabulary = vocabulary_of(None, ["<think>", "</think>", "｜DSML｜"], "deepseek_v32")
    turn = turn_of(vocabulary, tools=TOOLS)
    assert accepts(vocabulary, turn, "Hmm", "</think>", "\n\n<", "｜DSML｜", "function_calls>\n")


def test_what_cannot_go_with_a_schema_is_refused():
    vocabulary = vocabulary_of(template(writing("Llama 3")))
    with pytest.raises(RequestError, match="tools and schema cannot go together"):
        accepts(vocabulary, turn_of(vocabulary, tools=TOOLS))
    with pytest.raises(RequestError, match="has begun"):
        accepts(
            vocabulary,
            turn_of(vocabulary, [QUESTION, {"role": "assistant", "content": "{", "continue": True}]),
        )


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"type": "nonsense"}, "Invalid type: nonsense$"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/nowhere"}, "does not exist"),
        ({"$ref": "#"}, "no JSON value"),
    ],
)
def test_a_bad_schema_is_refused_with_the_reason(schema, reason):
    vocabulary = vocabulary_of(template())
    with pytest.raises(RequestError, match=reason):
        matcher_of(vocabulary, schema, turn_of(vocabulary))


def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        schema = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(RequestError, match="does not fetch"):
            matcher_of(vocabulary_of(template()), schema, None)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("count", [500, pytest.param(MAX_OPTIONAL_PROPERTIES, marks=pytest.mark.exhaustive)])
def test_many_optional_properties_work(count):
    matcher = matcher_of(vocabulary_of(template()), optional(count), None)
    matcher.consume(*b'{"p1": null, "p499": null}')
    assert matcher.is_complete


def test_a_schema_with_too_many_ways_to_go_on_says_what_to_do(monkeypatch):
    monkeypatch.setattr(structured_output, "_ITEMS_IN_A_ROW", 100)
    with pytest.raises(RequestError, match=r"Use fewer alternatives or optional properties.*items\)$"):
        matcher_of(vocabulary_of(template()), optional(50), None).consume(*b'{"p1": null, ')
