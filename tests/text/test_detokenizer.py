import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from exo_jupyter.conformance.checkpoints import byte_tokenizer
from exo_jupyter.text.detokenizer import Detokenizer


def sentencepiece_style():
    """Like Llama 2's: "▁" for a space, which is dropped at the start, and single bytes for the unknown."""
    entries = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocabulary = {entry: index for index, entry in enumerate(entries)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


STRADDLING = [b"a\xe2", b"\x82\xac\xe2", b"\xf0\x9f", b"\x98\x80 ", b"\xbd\xef\xbf"]
BYTES, PIECES = byte_tokenizer(STRADDLING)[0], sentencepiece_style()
TEXT = st.text("ab é€😀\n\0", max_size=12)


def chunks(tokenizer, ids, context=()):
    detokenizer = Detokenizer(tokenizer.decode, context, tokenizer.get_vocab_size())
    return [*(detokenizer.add(token) for token in ids), detokenizer.flush()]


@given(
    st.lists(st.sampled_from([0, 32, 97, 0x80, 0x82, 0x98, 0x9F, 0xAC, 0xE2, 0xF0, 0xFF, 260, 261, 262, 263]))
)
def test_any_bytes_stream_as_they_decode_at_once(ids):
    data = b"".join(bytes([token]) if token < 256 else STRADDLING[token - 260] for token in ids)
    assert "".join(chunks(BYTES, ids)) == data.decode(errors="replace")


@given(TEXT)
def test_sentencepiece_text_streams_whole(text):
    assert "".join(chunks(PIECES, PIECES.encode(text).ids)) == text


@given(TEXT.filter(bool), TEXT)
def test_a_continuation_keeps_its_leading_space(prompt, rest):
    context, whole = PIECES.encode(prompt).ids, PIECES.encode(f"{prompt} {rest}").ids
    assert "".join(chunks(PIECES, whole[len(context) :], context)) == f" {rest}"


RUNS = [
    [0xEF, 0xBF, 0xBD],
    [0x80],
    [0xE2],
    [261],
    [264],
    [0xEF, 0xBF],
    [0xBD],
    [0x82, 0xAC],
    [262],
    [97],
    [999],
]


@given(st.lists(st.tuples(st.sampled_from(RUNS), st.sampled_from([1, 2, 5, 15, 16, 17, 40])), max_size=5))
@example([([261], 17), (RUNS[0], 5)])  # the window is cut within the last whole character
def test_long_runs_of_broken_characters_stream_as_they_decode_at_once(runs):
    ids = [token for run, count in runs for token in run * count]
    data = b"".join(
        bytes([token]) if token < 256 else STRADDLING[token - 260] for token in ids if token < 999
    )
    assert "".join(chunks(BYTES, ids)) == data.decode(errors="replace")


@given(TEXT, st.integers(1, 30), TEXT)
def test_a_run_of_replacement_characters_survives_byte_fallback(before, count, after):
    text = before + "\ufffd" * count + after
    assert "".join(chunks(PIECES, PIECES.encode(text).ids)) == text


@pytest.mark.parametrize(
    ("tokenizer", "run"),
    [(BYTES, RUNS[0]), (PIECES, RUNS[0]), (BYTES, [0x80]), (BYTES, [261]), (BYTES, [264]), (BYTES, [999])],
)
def test_a_reply_of_2000_replacement_characters_takes_linear_work(tokenizer, run):
    decoded, ids = [], run * 2000
    detokenizer = Detokenizer(
        lambda ids: decoded.append(len(ids)) or tokenizer.decode(ids), known=tokenizer.get_vocab_size()
    )
    assert "".join(map(detokenizer.add, ids)) + detokenizer.flush() == tokenizer.decode(ids)
    assert sum(decoded) < 60 * len(ids)  # decoding all that is pending would take 1,000 or more for each


def test_spaces_survive_a_decoder_that_strips_them_from_the_ends():
    detokenizer = Detokenizer(lambda ids: bytes(ids).decode().strip())
    text = "in 2024" + " " * 40 + "or 9"
    assert "".join(map(detokenizer.add, text.encode())) == text


def test_a_character_appears_with_its_last_byte():
    assert chunks(BYTES, list("a€".encode())) == ["a", "", "", "€", ""]
