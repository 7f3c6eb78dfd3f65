from functools import cache
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from exo_jupyter.display.clusters import clusters, label
from exo_jupyter.protocol.llm.requests import token_bytes
from exo_jupyter.text.decoding import TokenDecoder
from exo_jupyter.text.vocabulary import Vocabulary
from tests.text.test_detokenizer import BYTES, PIECES

# Each is one grapheme, whatever its neighbours in this list.
GRAPHEMES = [
    *"a é П 東 ש م 😀\ufffd\n",
    *["e\u0301", "שָׁ", "कि", "น้ำ", "\u1112\u1161\u11ab", "❤\ufe0f", "1\ufe0f\u20e3", "👍🏽", "🇯🇵", "🇧🇷"],
    "👩\u200d👩\u200d👧",
]
REAL = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
TINY = {"bytes": BYTES, "fallback": PIECES}
each_tokenizer = pytest.mark.parametrize(
    "name", [*TINY, *(pytest.param(name, marks=pytest.mark.slow) for name in REAL)]
)


@cache
def coders(name):
    """The tokenizer, and the decoders of the text worker and of rank 0."""
    tiny = TINY.get(name)
    tokenizer = (
        PreTrainedTokenizerFast(tokenizer_object=tiny) if tiny else AutoTokenizer.from_pretrained(name)
    )
    vocabulary = Vocabulary(tokenizer, len(tokenizer) + 1)
    return tokenizer, vocabulary, TokenDecoder.of(vocabulary.table(), vocabulary.size)


def spelt(decoder, ids):
    return token_bytes(ids, map(decoder.piece, ids), decoder.fragments(ids))


@each_tokenizer
@given(graphemes=st.lists(st.sampled_from(GRAPHEMES), max_size=12))
def test_clusters_are_the_shortest_runs_that_the_tokenizer_decodes_to_whole_graphemes(name, graphemes):
    tokenizer, *decoders = coders(name)
    ids = tokenizer.encode("a" + "".join(graphemes), add_special_tokens=False)
    wholes = set(accumulate(["a", *graphemes]))
    for decoder in decoders:
        tokens = spelt(decoder, ids)
        found = clusters(tokens)
        texts = [text.removeprefix(" ") for text in accumulate(each.text for each in found)]
        assert texts == [tokenizer.decode(ids[: each.stop]) for each in found]
        assert set(texts) <= wholes
        assert [each.start for each in found] == [0, *(each.stop for each in found[:-1])]
        if "\ufffd" not in graphemes:  # or a part of a character would decode to a whole one
            counts = range(1, len(ids) + 1)
            assert [each.stop for each in found] == [n for n in counts if tokenizer.decode(ids[:n]) in wholes]


@each_tokenizer
def test_no_two_parts_of_characters_look_alike(name):
    tokenizer, *decoders = coders(name)
    ids = [token for token in range(len(tokenizer)) if "\ufffd" in decoders[1].decode([token])]
    for decoder in decoders:
        tokens = spelt(decoder, ids)
        assert [each.decode(errors="replace") for each in tokens] == [tokenizer.decode([n]) for n in ids]
        assert len(set(map(label, tokens))) == len(ids) >= 128
        assert spelt(decoder, [len(tokenizer)]) == [b""]  # it only pads the embedding


def test_tokens_on_both_sides_of_an_eviction_stay_apart():
    tokens = [b"\xe6\x9d", b"\xb1", b"e", "\u0301".encode()]
    assert clusters(tokens, [0, 1, 2, 3]) == [(0, 2, "東"), (2, 4, "e\u0301")]
    assert [each.text for each in clusters(tokens, [0, 4, 5, 9])] == [r"\xe6\x9d", r"\xb1", "e", "\u0301"]


@given(st.lists(st.binary(max_size=3)))
def test_any_bytes_are_all_shown_once(tokens):
    found = clusters(tokens)
    assert [index for each in found for index in range(each.start, each.stop)] == list(range(len(tokens)))
    assert "".join(each.text for each in found) == label(b"".join(tokens))
