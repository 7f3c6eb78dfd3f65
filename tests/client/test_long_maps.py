"""Maps for long experiments: checks before anything runs, errors in their places, and checkpoints."""

import codecs
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import fields, make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import exo_jupyter as exo
from exo_jupyter.client import prompt_check
from exo_jupyter.client.batch import Batch
from exo_jupyter.client.reply import end_tokens, fragments
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.agent import write_agent
from tests.support.caches import assert_close, greedy, ids
from tests.support.engines import log_softmax
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

FIXTURE = Path(__file__).parents[1] / "fixtures" / "map-v1.jsonl"
OPTIONS = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}
PROMPTS = [ids(2 + n, n) for n in range(5)]


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, name="long-maps", context=40) as model:
        yield model


@pytest.fixture
def sent(monkeypatch):
    """The requests that maps have submitted."""
    works, submit = [], Batch.submit
    monkeypatch.setattr(Batch, "submit", lambda *given: works.append(given[1].work) or submit(*given))
    return works


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def reference(folder, prompt):
    plain = Plain(folder)
    return greedy(plain, 3, plain.extend(prompt)[-1])


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def interrupt_after(monkeypatch, count, then=None):
    def counting(batch, tokens):
        batch.done += 1
        if batch.done == count:
            if not then:
                raise KeyboardInterrupt
            then(batch)

    monkeypatch.setattr(Batch, "count", counting)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ("", "is empty"),
        ([], "is empty"),
        ("x" * 40, "41 tokens, but the context holds 40"),
        (ids(41), "41 tokens, but the context holds 40"),
        ([{"role": "user", "content": "x" * 40}], "the context holds 40"),
        ([999], "outside the model's vocabulary"),
        (float("nan"), "must be a string"),
    ],
)
@pytest.mark.parametrize("method", ["map", "map_trace", "map_score"])
def test_a_bad_prompt_is_found_before_any_runs(model, sent, monkeypatch, method, bad, complaint):
    monkeypatch.setattr(prompt_check, "_MOST_PROMPTS", 2)
    with pytest.raises(
        exo.RequestError, match=rf"(?s)prompts\[3\] is refused.*{complaint}.*2 of 6.*prompts\[5\]"
    ):
        getattr(model, method)(["a", [1], "b", bad, "c", bad])
    assert sent == []


def test_the_check_refuses_just_what_the_run_would(model, sent):
    full, answered = ids(40), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "x" * 15}]
    assert [len(each) for each in model.map_score([full, answered])] == [39, 33]
    assert len(model.map([ids(60)], budget=exo.Budget("sinks", keep=8), **OPTIONS)[0].tokens) == 3
    sent.clear()
    refusals = model.map([full, answered], errors="return")
    refusals += model.map_score([ids(30), "a"], continuation=["x" * 11, "x" * 4000], errors="return")
    assert ([each.code for each in refusals], sent) == (["context_length_exceeded"] * 4, [])


def test_a_data_frame_is_refused_and_its_columns_are_taken(model, tiny_folder, tmp_path):
    table = pd.DataFrame({"text": ["a", "b"], "ids": PROMPTS[:2], "seed": [4, 5]}, index=[7, 3])
    for run in model.map, model.map_score, lambda texts: model.harvest(texts, to=tmp_path):
        with pytest.raises(exo.RequestError, match=r"whole DataFrame. Pass the column"):
            run(table)
    expected = [reference(tiny_folder, prompt) for prompt in PROMPTS[:2]]
    for prompts in table["ids"], [pd.Series(prompt) for prompt in PROMPTS[:2]]:
        assert [reply.tokens for reply in model.map(prompts, **OPTIONS)] == expected
    assert [reply.seed for reply in model.map(table["text"], seed=table["seed"], **OPTIONS)] == [4, 5]
    assert [len(each) for each in model.map_score(table["text"], continuation=table["ids"])] == [2, 3]


@pytest.mark.parametrize("method", ["map", "map_trace", "map_score"])
def test_a_failed_prompts_place_holds_its_error(model, method):
    edits = [[], [], [exo.Hook(0, lambda x: 1 / 0)], [], []]
    options = OPTIONS if method == "map" else {}
    results = getattr(model, method)(["ab", "", "cd", None, "ef"], edits=edits, errors="return", **options)
    assert [isinstance(each, exo.RequestError) for each in results] == [False, True, True, True, False]
    assert ("is empty" in str(results[1]), "ZeroDivisionError" in str(results[2])) == (True, True)


def test_a_mistake_in_shared_options_is_raised_though_errors_are_returned(model):
    for options, complaint in [({"temperature": -1}, "temperature must"), ({"adapter": "x"}, "no adapter")]:
        with pytest.raises(exo.RequestError, match=complaint):
            model.map(PROMPTS, errors="return", **options)
    with pytest.raises(exo.RequestError, match="errors must be one of 'raise', 'return'"):
        model.map(PROMPTS, errors="ignore")


@pytest.mark.parametrize("fate", ["interrupted", "unloaded", "killed"])
def test_an_interrupt_or_a_lost_model_is_raised_though_errors_are_returned(tiny_folder, monkeypatch, fate):
    with exo.load(tiny_folder, name="doomed", restarts=0) as model:

        def kill(batch):
            os.kill(model.ranks[0].pid, signal.SIGKILL)
            eventually(lambda: model.status == "failed")

        then, raised = {
            "interrupted": (None, KeyboardInterrupt),
            "unloaded": (lambda batch: model.unload(), exo.RequestError),
            "killed": (kill, exo.RankError),
        }[fate]
        interrupt_after(monkeypatch, 2, then)
        with pytest.raises(raised) as caught:
            model.map(["", *PROMPTS * 40], errors="return", **OPTIONS)
    refusal, *others = caught.value.partial
    assert {type(each) for each in others} == {exo.Reply, type(None)}
    assert "is empty" in str(refusal)


def test_a_second_run_does_only_what_is_missing_and_what_failed(model, tiny_folder, path, sent):
    first = model.map([*PROMPTS[:2], "", PROMPTS[3]], checkpoint=path, errors="return", **OPTIONS)
    sent.clear()
    replies = model.map(PROMPTS, checkpoint=path, reuse=False, **OPTIONS)
    assert [list(work.prompt.ids) for work in sent] == [PROMPTS[2], PROMPTS[4]]
    assert [reply.tokens for reply in replies] == [reference(tiny_folder, prompt) for prompt in PROMPTS]
    assert replies[0].seed == first[0].seed
    heading, *lines = lines_of(path)
    assert (heading["version"], heading["settings"]["max_tokens"]) == (1, "3")
    assert {line["index"]: line["text"] for line in lines} == {n: each.text for n, each in enumerate(replies)}
    assert model.replay(lines[0]["record"]).text == lines[0]["text"]


def assert_same_reply(restored, original):
    for name in (each.name for each in fields(exo.Reply) if each.name not in ("logprobs", "_recording")):
        assert getattr(restored, name) == getattr(original, name), name
    np.testing.assert_array_equal(restored.logprobs, original.logprobs, strict=True)
    assert restored.record == original.record


def test_replies_come_back_whole_with_their_records(model, path, sent):
    forbidden = np.where(np.isin(np.arange(320), [200, checkpoints.END]), 0, -np.inf)
    edits = [exo.Steer(-1, forbidden, site="logits"), exo.Noise(0, 0.1)]
    options = OPTIONS | {"edits": edits, "top_logprobs": 3, "ignore_eos": False, "logit_bias": {200: 50}}
    (original,), (restored,) = (model.map(["é"], checkpoint=path, **options) for _ in range(2))
    assert (len(sent), original.top_logprobs[0][2].logprob) == (1, -np.inf)
    assert end_tokens(original)
    assert fragments(original)
    assert_same_reply(restored, original)
    with pytest.raises(exo.RequestError, match="leaves out the arrays of edits"):
        model.replay(lines_of(path)[1]["record"])


def test_reasoning_calls_and_parsed_answers_come_back(tmp_path, sent):
    point, tool = make_dataclass("Point", [("x", int), ("y", int)]), {"name": "add"}
    with exo.load(write_agent(tmp_path / "agent")) as model:
        for cue, options in ("T", {}), ("A", {"tools": [tool]}), ("J", {"schema": point}):
            prompts = [[{"role": "user", "content": f"#{cue}"}]]
            runs = [model.map(prompts, checkpoint=tmp_path / cue, **options)[0] for _ in range(2)]
            assert runs[1].reasoning or runs[1].tool_calls or runs[1].parsed == point(4, 5)
            assert_same_reply(*runs)
    assert len(sent) == 3


def test_scores_have_a_checkpoint_too_and_traces_are_sent_to_harvest(model, tiny_folder, path, sent):
    model.map_score(PROMPTS[:2], continuation=[[7], [8]], checkpoint=path)
    scores = model.map_score(PROMPTS[:3], continuation=[[7], [8], [9]], checkpoint=path)
    assert len(sent) == 3
    for token, prompt, score in zip((7, 8, 9), PROMPTS, scores, strict=False):
        assert_close(score, log_softmax(Plain(tiny_folder).extend(prompt))[-1, [token]])
    with pytest.raises(exo.RequestError, match="another continuation"):
        model.map_score(PROMPTS[:2], continuation=[[7], [9]], checkpoint=path)
    with pytest.raises(exo.RequestError, match=r"results \(scores there, replies here\)"):
        model.map(PROMPTS, checkpoint=path)
    for method, options in [
        (model.map_trace, {}),
        (model.map, {"capture": "residual"}),
        (model.map, {"edits": [[exo.Read(0, abs)]] * 5}),
    ]:
        with pytest.raises(exo.RequestError, match=r"no place for .*harvest"):
            method(PROMPTS, checkpoint=path.with_name("other"), **options)


@pytest.mark.parametrize(
    ("first", "second", "complaint"),
    [
        ({}, {"max_tokens": 4}, r"max_tokens \(3 there, 4 here\)"),
        ({}, {"stop": "x"}, r"stop \(not given there"),
        ({"top_k": 2}, {}, r"top_k \(2 there, not given here\)"),
        ({}, {"seed": 1}, "seed"),
        ({"seed": [1, 2]}, {"seed": [1, 3]}, r"prompts\[1\] was made with another seed"),
        ({"seed": [1, 2]}, {}, r"prompts\[0\] was made with another option"),
        ({"edits": [exo.Ablate(0)]}, {"edits": [exo.Ablate(1)]}, "in: edits"),
        ({"edits": [[], [exo.Hook(0, abs)]]}, {"edits": [[], [exo.Hook(0, np.sin)]]}, "another edits"),
        ({}, {"prompts": PROMPTS[1::-1]}, r"prompts\[0\] is not the prompt"),
        ({}, {"prompts": [PROMPTS[0], None], "errors": "return"}, r"prompts\[1\] is not the prompt"),
    ],
)
def test_results_of_other_options_or_prompts_are_not_mixed_in(model, path, sent, first, second, complaint):
    call = OPTIONS | {"prompts": PROMPTS[:2], "checkpoint": path}
    model.map(**call | first)
    written = path.read_bytes()
    with pytest.raises(exo.RequestError, match=complaint) as caught:
        model.map(**call | second)
    assert (path.read_bytes(), len(sent), any(getattr(caught.value, "partial", ()))) == (written, 2, False)


@pytest.mark.slow
def test_results_of_another_model_are_not_mixed_in_and_another_split_goes_on(model, tiny_folder, path, sent):
    model.map(PROMPTS[:1], checkpoint=path, **OPTIONS)
    copy = shutil.copytree(tiny_folder, path.with_name("copy"))
    with exo.load(copy, ranks=2, engine="mlx") as other:
        other.map(PROMPTS[:2], checkpoint=path, **OPTIONS)
    assert len(sent) == 2
    config, weights = checkpoints.llama(context=200_000)
    weights["model.norm.weight"][0] = 2
    (copy / "generation_config.json").write_text('{"repetition_penalty": 2}')
    for folder, name in (
        (copy, "the defaults"),
        (checkpoints.write(path.with_name("tuned"), config, weights), "weights"),
    ):
        with exo.load(folder) as other, pytest.raises(exo.RequestError, match=f"differ .* in: {name}"):
            other.map(PROMPTS, checkpoint=path, **OPTIONS)


def test_a_run_without_results_binds_the_file_to_nothing(model, path):
    with pytest.raises(exo.RequestError, match="no layer 9"):
        model.map(PROMPTS, checkpoint=path, edits=[exo.Ablate(9)])
    assert len(model.map(PROMPTS, checkpoint=path, **OPTIONS)) == len(lines_of(path)) - 1 == 5


def test_a_second_writer_is_refused(model, path, monkeypatch):
    def intrude(batch):
        with pytest.raises(exo.RequestError, match="Another map is writing"):
            model.map(PROMPTS, checkpoint=path, **OPTIONS)
        raise KeyboardInterrupt

    interrupt_after(monkeypatch, 2, intrude)
    with pytest.raises(KeyboardInterrupt, match=r"run\.jsonl keeps them"):
        model.map(PROMPTS, checkpoint=path, **OPTIONS)
    assert len(lines_of(path)) == 3


@pytest.mark.parametrize(
    "contents",
    [
        b"notes",
        b'{"prompt": "a"}\n',
        b"\n\nnotes\n",
        b"\xff\0\n",
        b'{"format": "other", "version": 1}\n',
        b"[" * 10**5,
    ],
    ids=lambda contents: repr(contents[:12]),
)
def test_a_file_that_is_no_checkpoint_is_left_as_it_is(model, path, contents):
    path.write_bytes(contents)
    with pytest.raises(exo.RequestError, match=r"not the checkpoint of a map|not written by a map"):
        model.map(PROMPTS, checkpoint=path, **OPTIONS)
    assert path.read_bytes() == contents


def test_what_is_no_file_is_refused(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for place in tmp_path, tmp_path / "pipe", tmp_path / "absent" / "run.jsonl", "", True:
        with pytest.raises(exo.RequestError, match=r"cannot be written|checkpoint must be"):
            model.map(PROMPTS, checkpoint=place, **OPTIONS)


def test_a_file_that_is_cut_anywhere_keeps_its_whole_lines(model, path, sent):
    model.map(PROMPTS[:2], checkpoint=path, **OPTIONS)
    whole = path.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    for length in 5, 60, *(end + more for end in ends for more in (-1, 0, 1, 9)):
        path.write_bytes(whole[:length])
        sent.clear()
        model.map(PROMPTS[:3], checkpoint=path, **OPTIONS)
        assert len(sent) == 3 - sum(end <= length for end in ends[1:])
        assert sorted(line["index"] for line in lines_of(path)[1:]) == [0, 1, 2]


def test_version_1_goes_on_also_from_an_editor_and_a_damaged_line_is_named(model, tiny_folder, path, sent):
    written = FIXTURE.read_bytes()
    path.write_bytes(codecs.BOM_UTF8 + written.replace(b"\n", b"\r\n\r\n"))
    replies = model.map(["Grüß dich", [1, 2], [3]], seed=[1, 2, 3], checkpoint=path, **OPTIONS)
    assert [reply.tokens for reply in replies[1:]] == [reference(tiny_folder, each) for each in ([1, 2], [3])]
    assert (len(sent), replies[0].record["prompt"]) == (1, "Grüß dich")
    for old, new, complaint in [
        (b'"pieces"', b'"peaces"', "line 2 cannot be read.*Delete that line"),
        (written, written.replace(b"\n", b"\r"), "is not the checkpoint of a map"),
        (b'"version":1', b'"version":2', "version 2 .* Upgrade"),
    ]:
        path.write_bytes(written.replace(old, new, 1))
        with pytest.raises(exo.RequestError, match=complaint):
            model.map([], checkpoint=path, **OPTIONS)


def test_the_replies_of_a_map_share_one_copy_of_its_edits_arrays(model, sent):
    model.map(PROMPTS, edits=[exo.Steer(0, np.ones(64))], **OPTIONS)
    assert len({id(work.edits[0].values) for work in sent}) == 1


KERNEL = """
import sys, time
import exo_jupyter as exo
from exo_jupyter.client.batch import Batch

def count(batch, tokens):
    batch.done += 1
    if batch.done == 7:
        print("seven", flush=True)
        time.sleep(600)

Batch.count = count
model = exo.load(sys.argv[1])
model.map([[n] for n in range(20)], checkpoint=sys.argv[2], max_tokens=3, temperature=0, ignore_eos=True)
"""


@pytest.mark.slow
def test_a_checkpoint_survives_a_killed_kernel(model, tiny_folder, path, sent):
    prompts = [[n] for n in range(20)]
    with subprocess.Popen(
        [sys.executable, "-c", KERNEL, tiny_folder, path], stdout=subprocess.PIPE
    ) as kernel:
        try:
            assert kernel.stdout.readline() == b"seven\n"
            with pytest.raises(exo.RequestError, match="Another map is writing"):
                model.map(prompts, checkpoint=path, **OPTIONS)
        finally:
            kernel.send_signal(signal.SIGKILL)
    replies = model.map(prompts, checkpoint=path, **OPTIONS)
    assert len(sent) == 13
    assert [reply.tokens for reply in replies] == [reference(tiny_folder, prompt) for prompt in prompts]
