import json
import os
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pytest

import exo_jupyter as exo

pytestmark = pytest.mark.ranks_in_threads

FIXTURE = Path(__file__).parents[2] / "fixtures" / "chat-v1.json"
SAVED = json.loads(FIXTURE.read_bytes())


def changed(**fields):
    return json.dumps(SAVED | fields)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_and_is_written_back_the_same(model, tmp_path, add, encoding):
    path = tmp_path / "chat.json"
    path.write_text(FIXTURE.read_text("utf-8"), encoding)
    chat = model.open_chat(path, tools=[add])
    assert (chat.messages, chat.system) == (SAVED["messages"], "Sei höflich.")
    shown = chat._repr_mimebundle_()["text/plain"]
    assert "→ add(a=2, b=3)\n← 5\nassistant: It is [cancelled]" in shown
    chat.save(path)
    assert json.loads(path.read_bytes()) == SAVED
    assert add.calls == []


def test_version_2_opens_and_is_written_back_with_its_answers_tokens(model, tmp_path):
    fixture = FIXTURE.with_name("chat-v2.json")
    saved = json.loads(fixture.read_bytes())
    chat = model.open_chat(fixture)
    assert (saved["version"], list(saved["answers"]), chat.messages) == (2, ["2"], saved["messages"])
    chat.save(tmp_path / "chat.json")
    assert json.loads((tmp_path / "chat.json").read_bytes()) == saved | {"model": model.name}


def test_each_answer_keeps_its_seed_and_its_models_source(model, tmp_path):
    chat, path = model.open_chat(FIXTURE.with_name("chat-v2.json")), tmp_path / "chat.json"
    seeds = [7, chat.send("Hi").seed, chat.send("Hi", seed=5).seed]
    chat.save(path)
    model.open_chat(path).save(path)
    answers = json.loads(path.read_bytes())["answers"].values()
    assert [answer["seed"] for answer in answers] == seeds
    assert [Path(answer.get("source", "")).name for answer in answers] == ["", "agent", "agent"]


def test_a_reopened_chat_has_its_options_and_runs_only_functions_that_are_given_again(model, add):
    chat = model.open_chat(FIXTURE)
    assert chat.send("Hi").text == "An"
    chat.send("#A", max_tokens=None)
    assert [call.name for call in chat.pending] == ["add"]
    model.open_chat(FIXTURE, tools=[add], max_tokens=9).send("#A")
    assert add.calls == [(2, 3)]


def test_a_class_is_saved_as_its_schema(model, tmp_path):
    point = make_dataclass("Point", [("x", int), ("y", int)])
    model.chat(schema=point, max_tokens=np.int64(9)).save(tmp_path / "chat.json")
    assert model.open_chat(tmp_path / "chat.json").send("#J").parsed == {"x": 4, "y": 5}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (changed()[:-20], "is damaged: .*line 1"),
        ("", "is damaged"),
        ("[" * 100_000, "is damaged"),
        (json.dumps(SAVED["messages"]), r"model.chat\(messages="),
        (changed(version=3, more=1), "version 3 .* Upgrade"),
        (changed(version="1"), "is damaged: .*version"),
        (changed(messages=[{"role": "user"}]), "is damaged: The content of message 0"),
        (changed(messages=[{"role": "user", "content": "\ud800"}]), "is damaged"),
        (changed(messages=[{"role": "User", "content": ""}]), "is damaged: The role of message 0"),
        (changed(tools=["os.system"]), "is damaged: Tool 0"),
        (changed(options={"schema": "os.system"}), "is damaged: schema"),
        (changed(options={"colour": 1}), "is damaged: There is no option 'colour'"),
    ],
    ids=lambda value: value[-25:],
)
def test_a_bad_file_is_refused_with_the_cause(model, tmp_path, text, complaint):
    (tmp_path / "chat.json").write_text(text)
    with pytest.raises(exo.ExoError, match=complaint):
        model.open_chat(tmp_path / "chat.json")


def test_what_is_no_file_is_neither_read_nor_replaced(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe", tmp_path / "absent" / "chat.json"):
        for use in (model.open_chat, model.chat().save):
            with pytest.raises(exo.ExoError, match=r"not a file|No such file"):
                use(path)


def test_saving_keeps_links_and_permissions_and_a_failure_keeps_the_old_file(model, tmp_path, monkeypatch):
    real, link = tmp_path / "real.json", tmp_path / "link.json"
    real.touch(0o600)
    link.symlink_to(real)
    model.chat("First").save(link)

    def fill_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_disk)
    with pytest.raises(exo.ExoError, match="No space left"):
        model.chat("Second").save(link)
    assert (model.open_chat(real).system, real.stat().st_mode & 0o777) == ("First", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, real]
