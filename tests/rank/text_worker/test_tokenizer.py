"""The ids and the templates that a model's folder gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoTokenizer

from exo_jupyter.config.chat_messages import conversation_of
from exo_jupyter.conformance.checkpoints import END, START, byte_tokenizer, write_tokenizer
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.llm.requests import Text
from exo_jupyter.rank.text_worker.tokenizer import load_tokenizer
from exo_jupyter.text.vocabulary import Vocabulary
from tests.text.chat_formats import QUESTION, TOOLS

TEXT = "Steps:\n\n1. Mix 1234 g.\n\n2. Bake it.\n    3 minutes, naïve 東京 😀\t'S  "
SETTINGS = "tokenizer_config.json"


def vocabulary_in(folder):
    return Vocabulary(load_tokenizer(Path(folder), "llama"), 10**6)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer"])
def test_the_rules_of_tokenizer_json_hold_whatever_class_is_named(folder, kind):
    own = Tokenizer(models.BPE({"a": 0, "1": 1, "a1": 2, "aa": 3}, [("a", "1"), ("a", "a")]))
    own.pre_tokenizer = pre_tokenizers.Split("1", "merged_with_previous")
    write(folder, {"tokenizer.json": own.to_str(), SETTINGS: {"tokenizer_class": kind}})
    assert vocabulary_in(folder).encode(Text("a1aa")) == own.encode("a1aa").ids == [2, 3]


def test_what_training_left_in_a_tokenizer_does_not_change_a_prompt(folder):
    own, _ = byte_tokenizer(["ab"])
    own.model = models.BPE(own.get_vocab(), [("a", "b")], dropout=1.0)
    own.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", START), ("</s>", END)]
    )
    own.enable_truncation(3)
    own.enable_padding(length=9)
    settings = {"add_eos_token": True, "split_special_tokens": True, "model_max_length": 2}
    write(folder, {"tokenizer.json": own.to_str(), SETTINGS: settings})
    vocabulary = vocabulary_in(folder)
    assert vocabulary.encode(Text("abcde")) == vocabulary.encode(Text("<s>abcde")) == [START, 260, *b"cde"]
    assert vocabulary.encode(Text("c</s>")) == [START, *b"c", END]


@pytest.mark.parametrize(("stated", "start"), [({}, "<s>"), ({"bos_token": None}, None)])
def test_special_tokens_that_the_settings_leave_out_are_those_of_the_class(folder, stated, start):
    write(folder, {SETTINGS: {"tokenizer_class": "LlamaTokenizerFast"} | stated})
    tokenizer = vocabulary_in(folder).tokenizer
    assert (tokenizer.bos_token, tokenizer.eos_token_id) == (start, END)


def saying(word):
    return word + "{{ messages[0].content }}{% if tools %}{{ tools[0].function.name }}{% endif %}"


NAMED = [{"name": "default", "template": saying("A")}, {"name": "tool_use", "template": saying("B")}]
FOR_TOOLS = {"additional_chat_templates/tool_use.jinja": saying("B")}


@pytest.mark.parametrize(
    ("files", "for_tools"),
    [
        ({"chat_template.json": {"chat_template": saying("A")}}, "A"),
        (
            {"chat_template.json": {"chat_template": saying("X")}, SETTINGS: {"chat_template": saying("A")}},
            "A",
        ),
        ({"chat_template.jinja": saying("A"), SETTINGS: {"chat_template": saying("X")}}, "A"),
        ({SETTINGS: {"chat_template": NAMED}}, "B"),
        ({"chat_template.jinja": saying("A")} | FOR_TOOLS, "B"),
        ({SETTINGS: {"chat_template": saying("A")}} | FOR_TOOLS, "B"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_templates_are_found_wherever_they_are_stored(folder, files, for_tools, encoding):
    write(folder, {SETTINGS: {}, "special_tokens_map.json": {"eos_token": "</s>"}} | files)
    for file in folder.rglob("*.j*"):
        file.write_bytes(file.read_text().encode(encoding))
    vocabulary = vocabulary_in(folder)
    assert vocabulary.tokenizer.eos_token_id == END
    assert vocabulary.encode(conversation_of([QUESTION])) == list(b"AHi")
    assert vocabulary.encode(conversation_of([QUESTION], TOOLS)) == list(f"{for_tools}Hiweather".encode())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model":'),
        (SETTINGS, b'{"eos_token": "</s>",}'),
        (SETTINGS, b'{"chat_template": 1}'),
        ("special_tokens_map.json", b""),
        ("chat_template.json", b"{{ messages }}"),
        ("chat_template.jinja", "Hé!".encode("cp1252")),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folder, name, content):
    (folder / name).write_bytes(content)
    with pytest.raises(LoadError, match=str(folder / name)):
        vocabulary_in(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "tools"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", None),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", TOOLS),
        ("openai-community/gpt2", None),
        pytest.param("allenai/OLMo-2-0425-1B-Instruct", None, marks=pytest.mark.exhaustive),
        pytest.param("EleutherAI/pythia-70m", None, marks=pytest.mark.exhaustive),
    ],
)
def test_a_published_model_gets_its_own_text_in_the_ids_of_its_tokenizer_json(source, tools):
    folder = Path(snapshot_download(source, allow_patterns=["*.json", "*.txt"], ignore_patterns="*/*"))
    own, theirs = Tokenizer.from_file(str(folder / "tokenizer.json")), AutoTokenizer.from_pretrained(folder)
    vocabulary = Vocabulary(
        load_tokenizer(folder, json.loads((folder / "config.json").read_text())["model_type"]), 10**6
    )
    ids = vocabulary.encode(Text(TEXT))
    assert (ids, vocabulary.decode(ids)) == (own.encode(TEXT).ids, TEXT)
    assert vocabulary.tokenizer.eos_token_id == theirs.eos_token_id
    for stored in Path(__file__).parents[2].glob(f"references/{source.partition('/')[2]}.npz"):
        ids = np.load(stored)["prompt"].tolist()
        assert own.encode(own.decode(ids, skip_special_tokens=False)).ids == ids
    if not theirs.chat_template:
        return
    assert vocabulary.answer_ends == {theirs.eos_token_id}
    asked = [{"role": "user", "content": TEXT}]
    for messages in (asked, [*asked, {"role": "assistant", "content": TEXT}]):
        for offered in (None, tools):
            text = theirs.apply_chat_template(
                messages, offered, tokenize=False, add_generation_prompt=messages is asked
            )
            wanted = own.encode(text, add_special_tokens=False).ids
            assert vocabulary.encode(conversation_of(messages, offered)) == wanted
