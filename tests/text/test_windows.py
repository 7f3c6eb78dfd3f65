"""Long texts are tokenised and decoded in parts, with the same result as a whole."""

from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import PreTrainedTokenizerFast

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.requests import Text
from exo_jupyter.text import windows
from exo_jupyter.text.decoding import TokenDecoder
from exo_jupyter.text.vocabulary import Vocabulary
from exo_jupyter.text.windows import encode_in_windows

UNITS = [
    "a",
    "ab",
    " ",
    "\n",
    " \n",
    "1",
    "123",
    "é",
    "e\u0301",
    "😀",
    "中",
    "=",
    "<mask>",
    "the cat's ",
    "A",
    ".",
]
RUNS = st.lists(st.tuples(st.sampled_from(UNITS), st.sampled_from([1, 2, 3, 50, 331, 700, 1501])), max_size=8)
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITS = {"Llama 3": LLAMA_3, "digits from the right": r"\d{1,3}(?=(?:\d{3})*(?!\d))"}
KINDS = ["GPT-2", *SPLITS, "Llama 2", "Unigram", "WordPiece"]


@cache
def tokenizer_of(kind):
    tokenizer = assembled(kind) if kind in ("Unigram", "WordPiece") else trained(kind)
    tokenizer.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return tokenizer


def assembled(kind):
    """From another's pieces, since the trainers of these give a different vocabulary each time."""
    pieces = sorted(trained("Llama 2").get_vocab())
    if kind == "Unigram":
        scores = [(piece, -(len(piece) ** 0.5) - index / 100) for index, piece in enumerate(pieces)]
        tokenizer = Tokenizer(models.Unigram([("?", 0.0), *scores], unk_id=0))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Metaspace(), decoders.Metaspace()
    else:
        words = [piece for piece in pieces if "▁" not in piece and "\n" not in piece]
        entries = ["[UNK]", *words, *(f"##{word}" for word in words)]
        tokenizer = Tokenizer(models.WordPiece({entry: index for index, entry in enumerate(entries)}))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitters.BertPreTokenizer(), decoders.WordPiece()
    return tokenizer


def trained(kind):
    if kind == "Llama 2":
        tokenizer, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer()
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        trainer = trainers.BpeTrainer(initial_alphabet=splitters.ByteLevel.alphabet())
        first = [splitters.Split(Regex(SPLITS[kind]), "isolated")] if kind in SPLITS else []
        last = splitters.ByteLevel(add_prefix_space=not first, use_regex=not first)
        tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
        tokenizer.pre_tokenizer = splitters.Sequence([*first, last])
    trainer.show_progress = False
    corpus = [unit * count for unit in UNITS if unit != "😀" for count in (1, 2, 3, 8)]
    tokenizer.train_from_iterator([*corpus, "\n  ", "a b"], trainer)
    return tokenizer


def check_windows(kind, runs, width=512):
    text, tokenizer = "".join(unit * count for unit, count in runs), tokenizer_of(kind)
    parts = encode_in_windows(tokenizer, text, width)
    assert [token for part in parts for token in part] == tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@example([("😀", 1), ("a", 700)])  # where it is dropped, the offsets after it are wrong
@given(RUNS)
def test_windows_give_the_tokens_of_the_whole_text(kind, runs):
    check_windows(kind, runs)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=500)
@given(RUNS)
def test_windows_give_the_tokens_of_many_whole_texts(kind, runs):
    check_windows(kind, runs)


@pytest.mark.parametrize("kind", ["GPT-2", "Llama 3", "Llama 2"])
@pytest.mark.parametrize("unit", ["a", "ab", "中", "the cat's "])
def test_a_long_run_needs_no_wider_window(kind, unit, monkeypatch):
    monkeypatch.setattr(windows, "WIDEST", 4096)
    check_windows(kind, [(unit, 10_000 // len(unit))], width=4096)


def test_a_run_that_cannot_be_split_is_refused_beyond_the_widest_window(monkeypatch):
    monkeypatch.setattr(windows, "WIDEST", 1024)
    with pytest.raises(RequestError, match="Break it up"):
        check_windows("digits from the right", [("1", 3000)])


@cache
def vocabulary_of(kind):
    return Vocabulary(PreTrainedTokenizerFast(tokenizer_object=tokenizer_of(kind)), 1000)


def test_tokenising_stops_once_it_is_past_the_limit():
    vocabulary, text = vocabulary_of("GPT-2"), "xyz" * 200_000  # a token for each character
    for encode, given_text in [(vocabulary.encode, Text(text)), (vocabulary.encode_continuation, text)]:
        with pytest.raises(RequestError, match=r"600,000 characters, which is at least [5-9]\d,\d+ tokens"):
            encode(given_text, 50_000)


@pytest.mark.parametrize("kind", ["GPT-2", "Llama 2", "Unigram", "WordPiece"])
@settings(max_examples=25)
@given(st.data())
def test_rank_0s_table_and_decoding_in_parts_give_the_tokenizers_text(kind, data):
    vocabulary = vocabulary_of(kind)
    ids = data.draw(st.lists(st.integers(0, len(vocabulary.tokenizer) + 1), max_size=30))
    decoder, whole = TokenDecoder.of(vocabulary.table(), 1000), tokenizer_of(kind).decode(ids, False)
    assert decoder.decode(ids) == decoder.decode_in_parts(ids, size=3) == whole
