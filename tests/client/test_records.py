"""Records of replies and traces, and their replay."""

import json
import os
import pickle
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import exo_jupyter as exo
from exo_jupyter.client import record as records
from exo_jupyter.client.arguments import OPTIONS, generate_request
from exo_jupyter.client.chat.chat import branch
from exo_jupyter.client.interventions.trace import _OPTIONS as TRACE_OPTIONS
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.llm.interventions import EditSpec
from exo_jupyter.protocol.llm.requests import Conversation, Generate, Text, TokenIds, TraceRequest
from exo_jupyter.protocol.llm.sampling_params import Sampling
from tests.support import loras
from tests.support.agent import write_agent
from tests.support.caches import assert_close, greedy, ids
from tests.support.delays import steps_slowed
from tests.support.engines import needs_cpu
from tests.support.losses import kill_rank

pytestmark = [
    pytest.mark.ranks_in_threads,
    pytest.mark.filterwarnings("error::exo_jupyter.protocol.errors.ReplayWarning"),
]

FIXTURE = Path(__file__).parents[1] / "fixtures" / "record-v1.json"
SAMPLED = {"max_tokens": 12, "temperature": 1.0, "ignore_eos": True}
QUESTION = [{"role": "user", "content": "Hello"}]
VECTORS = np.random.default_rng(0).normal(size=(6, 64))


@pytest.fixture(scope="module")
def model(tiny_folder):
    with exo.load(tiny_folder, name="records", engine="mlx", context=200) as model:
        yield model


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with exo.load(write_agent(tmp_path_factory.mktemp("records") / "agent")) as model:
        yield model


def stored(result):
    return json.loads(json.dumps(result.record, allow_nan=False))


def replayed(model, record, **options):
    """The result, and what is said to differ."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = model.replay(record, **options)
    return result, [each for warning in caught for each in warning.message.differences]


def assert_replays(model, reply, **options):
    again = model.replay(stored(reply), **options)
    assert (again.tokens, again.text, again.seed) == (reply.tokens, reply.text, reply.seed)
    assert_close(again.logprobs, reply.logprobs)
    return again


def test_every_field_of_a_request_is_recorded_as_its_option_or_is_declared_to_be_none():
    nested = {"prompt", "sampling"}
    of_replies = {
        name for kind in (Generate, Sampling, Conversation, Text, TokenIds) for name in kind.__struct_fields__
    }
    assert of_replies - nested - records.NO_OPTIONS <= set(OPTIONS)
    assert set(TraceRequest.__struct_fields__) - nested - records.NO_OPTIONS <= set(TRACE_OPTIONS)
    assert set(EditSpec.__struct_fields__) == {
        *("kind", "layer", "layers", "site", "positions", "units", "keys", "values", "is_stacked"),
        *("hook", "digest", "amount", "seed", "name"),
        "kept_at",  # only rank 0 sets it
    }


def test_every_option_of_generate_comes_back_from_its_record():
    """A new option needs a value here, and perhaps a spelling in client/record.py."""
    answer = [*QUESTION, {"role": "assistant", "content": "Well"}]
    examples = {
        **dict.fromkeys(("max_tokens", "seed", "top_k", "top_logprobs"), 3),
        **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), 0.5),
        **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0.5),
        **dict.fromkeys(("ignore_eos", "thinking", "continue_final_message"), True),
        **dict.fromkeys(("reuse", "speculate", "adapter"), False),
        "stop": "x",
        "regex": "a+",
        "choices": ["a", "b"],
        "schema": {"type": "integer"},
        "logit_bias": {5: 1.0, "a": -1.0},
        "reasoning_effort": "high",
        "template_options": {"a": [1]},
        "tools": [{"name": "add", "description": "Adds."}],
    }
    replayed_below = {"edits", "budget", "capture", "layers", "positions"}
    assert examples.keys() | replayed_below == set(OPTIONS)
    plain, _ = generate_request(answer, seed=1)
    for name, value in examples.items():
        request, _ = generate_request(answer, **{"seed": 1, name: value})
        options = json.loads(json.dumps(records.options_of(request)))
        assert generate_request(json.loads(request.prompt.messages), **options)[0] == request != plain, name


def test_a_record_outlasts_its_model_and_has_what_the_model_filled_in(tmp_path):
    folder = checkpoints.write_random(tmp_path / "sampler", layers=1)
    defaults = {"do_sample": True, "temperature": 0.7, "max_new_tokens": 5, "stop_strings": ["END"]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with exo.load(folder, engine="mlx", dtype="float32") as model:
        reply = model.generate("Hi")
    record = pickle.loads(pickle.dumps(reply)).record
    assert record == stored(reply)
    assert (record["prompt"], record["prompt_ids"], record["seed"]) == ("Hi", [256, 72, 105], reply.seed)
    expected = {"temperature": 0.7, "top_k": 50, "top_p": 1.0, "max_tokens": 5, "stop": ["END"]}
    assert {name: record["options"][name] for name in expected} == expected
    assert (record["model"]["source"], record["model"]["revision"]) == (str(folder), None)
    assert (record["setup"]["engine"], record["setup"]["dtype"]) == ("mlx", "float32")
    assert record["versions"]["exo-jupyter"].startswith(exo.__version__)

    (folder / "generation_config.json").write_text(json.dumps(defaults | {"temperature": 9, "min_p": 0.9}))
    with exo.load(folder, engine="mlx", dtype="float32") as model:
        again, differences = replayed(model, record)
    assert (again.tokens, differences) == (reply.tokens, ["the model's defaults for generating"])


@pytest.mark.parametrize(
    ("load", "named"),
    [
        ({"ranks": 2, "engine": "mlx"}, []),
        pytest.param(
            {"ranks": 2, "engine": "cpu", "strategy": "tensor"},
            ["engine ('mlx' in the record, 'cpu' now)"],
            marks=[needs_cpu, pytest.mark.slow],
        ),
    ],
)
def test_a_record_replays_on_another_split_and_engine(model, tiny_folder, load, named):
    reply = model.generate(QUESTION, edits=[exo.Noise(1, 0.3)], top_logprobs=2, **SAMPLED)
    with exo.load(tiny_folder, name="elsewhere", **load) as other:
        again, differences = replayed(other, stored(reply))
    assert (again.tokens, differences) == (reply.tokens, named)
    assert_close(again.logprobs, reply.logprobs)


def test_version_1_replays_to_the_tokens_of_the_reference(model, tiny_folder):
    record = json.loads(FIXTURE.read_bytes())
    reply, differences = replayed(model, record)
    plain = Plain(tiny_folder)

    def steer(site, layer, values, positions):
        return values + np.arange(64) / 32 if (site, layer) == ("residual", 1) else None

    assert reply.tokens == greedy(plain, 6, plain.extend(record["prompt_ids"], steer)[-1], steer)
    assert [each for each in differences if each.split()[0] not in record["versions"]] == []


def test_another_model_is_named_with_the_first_token_that_differs(model, tmp_path):
    reply = model.generate(ids(5), seed=1, **SAMPLED)
    folder = checkpoints.write_random(tmp_path / "other", layers=1)
    with exo.load(folder, engine="mlx", bits=8) as other, pytest.warns(exo.ReplayWarning) as caught:
        again = other.replay(reply.record)
    at = next(
        at for at, pair in enumerate(zip(reply.tokens, again.tokens, strict=True)) if len(set(pair)) > 1
    )
    for part in (
        "weights",
        "config",
        str(tmp_path / "other")[:90],
        "bits (None in the record, 8 now)",
        f"tokens[{at}]",
    ):
        assert part in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_an_adapter_is_known_by_its_digest_under_any_name(model, tiny_folder, tmp_path):
    first, second = (loras.write_peft(tmp_path / str(seed), tiny_folder, seed) for seed in (1, 2))
    path, options = tmp_path / "run.jsonl", SAMPLED | {"seed": 1}
    with exo.load(tiny_folder, name="tuned", engine="mlx", adapters={"a": first}) as tuned:
        (reply,) = tuned.map(["Hi"], adapter="a", checkpoint=path, **options)
        with tuned.prefill("Hi", adapter="a") as cache:
            assert_replays(tuned, cache.generate(**options))
    assert reply.record["adapter"]["source"] == str(first)
    with exo.load(tiny_folder, name="tuned", engine="mlx", adapters={"a": second, "b": first}) as tuned:
        assert_replays(tuned, reply)
        assert tuned.map(["Hi"], adapter="b", checkpoint=path, **options)[0].stats == reply.stats
        for adapter in "a", None, ["a"]:
            with pytest.raises(exo.RequestError, match="differ from this map's in: adapter"):
                tuned.map(["Hi"], adapter=adapter, checkpoint=path, **options)
        record = reply.record | {"adapter": {"digest": "0"}}
        assert replayed(tuned, record)[1][0].startswith("the adapter")
    with pytest.raises(exo.RequestError, match="no adapter 'a'"):
        model.replay(reply.record)


@pytest.mark.slow
@pytest.mark.parametrize("date", ["", "{{ strftime_now('%f') }}"])
def test_a_reply_that_outlived_a_rank_replays_unless_its_prompt_changed_on_the_way(tmp_path, date):
    folder = checkpoints.write_random(tmp_path / "dated", layers=1)
    checkpoints.write_tokenizer(folder, template=date + checkpoints.TEMPLATE)
    with exo.load(folder) as model:
        with steps_slowed():
            stream = model.stream(QUESTION, **SAMPLED | {"max_tokens": 200, "speculate": False})
            next(stream)
            kill_rank(model)
        with pytest.warns(exo.RestartWarning):
            reply = stream.result()
        if date:
            assert "its template then gave another prompt" in reply.record["unreplayable"]
        else:
            assert_replays(model, reply)


def test_the_ids_that_ran_run_again_though_the_template_tells_the_time(tmp_path):
    folder = checkpoints.write_random(tmp_path / "dated", layers=1)
    checkpoints.write_tokenizer(folder, template="{{ strftime_now('%S.%f') }}" + checkpoints.TEMPLATE)
    with exo.load(folder) as model:
        reply, later = (model.generate(QUESTION, seed=1, **SAMPLED) for _ in range(2))
        assert reply.record["prompt_ids"] != later.record["prompt_ids"]
        assert assert_replays(model, reply).record == reply.record
        trace = model.trace(QUESTION)
        assert model.replay(stored(trace)).tokens == trace.tokens


def test_reasoning_calls_and_stop_strings_are_read_as_they_were(agent):
    def add(a: int, b: int):
        """Add two numbers."""
        return a + b

    chat = agent.chat(tools=[add])
    chat.send("#T", stop=" it")
    chat.send("#A")
    thought, call, answer = chat.replies
    assert (thought.reasoning, thought.text, call.tool_calls[0].name) == ("Let me see.", "Seen", "add")
    for reply in thought, call, answer:
        again = agent.replay(json.loads(json.dumps(reply.record, sort_keys=True)))
        for name in ("text", "reasoning", "tool_calls", "finish_reason", "tokens"):
            assert getattr(again, name) == getattr(reply, name)
    assert [each["role"] for each in answer.record["prompt"]][-3:] == ["user", "assistant", "tool"]


def test_an_answer_with_a_chosen_token_says_why_it_cannot_be_replayed(model):
    chat = model.chat(max_tokens=4, top_logprobs=2, logit_bias={"a": 50})
    branched = branch(chat, 1, 1, exo.Alternative(98, "b", -1.0), chat.send("Hi")).result()
    assert branched.text == "abaa"
    with pytest.raises(exo.RequestError, match="cannot be replayed, since its first tokens were chosen"):
        model.replay(branched.record)


def test_a_schemas_class_must_be_passed_again(agent):
    @dataclass
    class Point:
        x: int
        y: int

    record = stored(agent.generate([{"role": "user", "content": "#J"}], schema=Point))
    with pytest.raises(exo.RequestError, match=r"parsed by the class 'Point'.*schema="):
        agent.replay(record)
    with pytest.raises(exo.RequestError, match="schema is not the one"):
        agent.replay(record, schema={"type": "object"})
    assert agent.replay(record, schema=Point).parsed == Point(4, 5)
    assert agent.replay(record, schema=record["options"]["schema"]).parsed == {"x": 4, "y": 5}


@pytest.mark.parametrize(
    "edit",
    [
        exo.Steer([0, 2], {0: VECTORS[0], 2: VECTORS[1]}, 2.0, positions="prompt"),
        exo.Steer(1, VECTORS[:4, :36].reshape(4, 6, 6) * 3, site="scores", positions=range(6)),
        exo.Steer(-1, np.where(np.arange(320) % 2, -np.inf, 0), site="logits"),
        exo.Patch(1, VECTORS[:2], positions=[-1, 0]),
        exo.Ablate("all", heads=[0, 3], positions=slice(1, None, 2)),
        exo.Ablate(1, neurons=range(100)),
        exo.Project(2, VECTORS[0]),
        exo.Clamp(1, VECTORS[0], 9.0),
        exo.Noise(0, 0.5, seed=4),
        exo.Mask(0, heads=[1, 2], queries=[-1], keys=slice(0, 3)),
    ],
    ids=repr,
)
def test_an_edit_is_data_in_a_record(model, edit):
    trace = model.trace(ids(6), capture=[], edits=[edit])
    again = model.replay(stored(trace))
    assert again.record == trace.record
    np.testing.assert_array_equal(again.logits, trace.logits)
    assert_replays(model, model.generate(ids(6), edits=[edit], **SAMPLED))


def test_hooks_and_reads_must_be_passed_again_and_keep_their_noise(model):
    def shake(x):
        return x + np.random.normal(size=x.shape)

    edits = [exo.Hook(1, shake), exo.Steer(2, VECTORS[0]), exo.Read(3, lambda x: x[:, :2], name="two")]
    hook, _, read = edits
    reply = model.generate(ids(5), edits=edits, **SAMPLED)
    for passed in edits, [hook, read]:
        assert_close(assert_replays(model, reply, edits=passed).reads["two"], reply.reads["two"])
    trace = model.trace(ids(5), edits=hook)
    assert_close(model.replay(stored(trace), edits=hook).logits, trace.logits)
    for passed, complaint in [
        (None, "needs a Hook at layer 1, a Read at layer 3"),
        ([exo.Hook(2, shake), read], r"differs from the record's edits\[0\] in layer"),
        ([exo.Hook(1, shake, seed=1), read], "in seed"),
        ([hook, exo.Steer(2, VECTORS[1]), read], r"edits\[1\] in vector"),
        ([exo.Hook(1, lambda x: x), read], r"not that of the record's edits\[0\].*\['digest'\] = None"),
    ]:
        with pytest.raises(exo.RequestError, match=complaint):
            model.replay(reply.record, edits=passed)
    record = trace.record
    record["edits"][0]["digest"] = None
    assert_close(model.replay(record, edits=exo.Hook(1, lambda x: x)).logits, model.logits(ids(5)))
    with pytest.raises(exo.RequestError, match="needs no Hook or Read"):
        model.replay(model.trace(ids(5)).record, edits=[hook])


@pytest.mark.exhaustive
def test_a_hook_is_known_again_in_another_process():
    pytest.importorskip("torch")
    program = (
        "import sys, torch; from exo_jupyter.client.interventions.pickling import hook_digest\n"
        "torch.manual_seed(int(sys.argv[1])); sae = torch.nn.Linear(2, 2).bfloat16(); names = set('abcdef')\n"
        "print(hook_digest(lambda x: sae(x) if names and x in {'a', 'b', 'c', 'd'} else x))"
    )
    first, again, other = (
        subprocess.check_output(
            [sys.executable, "-c", program, seed], env=os.environ | {"PYTHONHASHSEED": order}
        )
        for seed, order in ("01", "02", "11")
    )
    assert first == again != other


@pytest.mark.parametrize(
    "metric",
    [exo.LogitDiff("a", 7, position=2), exo.Loss(position=slice(1, 3)), exo.Direction(2, VECTORS[0])],
)
def test_a_trace_replays_with_its_captures_and_gradients(model, metric):
    trace = model.trace("Hello", capture=["heads"], layers=[1], positions=[2, 1], gradient=metric)
    again = model.replay(stored(trace))
    assert (again.positions, list(again.heads), again.metric) == ([2, 1], [1], trace.metric)
    assert_close(again.gradients.heads[1], trace.gradients.heads[1])


def test_streams_maps_budgets_and_a_replys_trace_have_records(model):
    assert_replays(model, model.stream("Hi", **SAMPLED).result())
    for reply in model.map(["Hi", ids(3)], edits=[exo.Steer(1, VECTORS[0])], **SAMPLED):
        assert_replays(model, reply)
    for budget in exo.Budget("sinks", keep=8), exo.Budget("snapkv", keep=[8, 9, 8, 9], window=2, every=3):
        assert_replays(model, model.generate(ids(20), budget=budget, **SAMPLED))
    trace = model.generate("Hi", capture="residual", positions="reply", **SAMPLED).trace
    assert_close(np.stack(model.replay(stored(trace)).residual), np.stack(trace.residual))


def test_a_reply_that_the_context_ended_ends_there_again(model, tiny_folder):
    reply = model.generate(ids(195), temperature=1.0, ignore_eos=True)
    with exo.load(tiny_folder, name="roomy", engine="mlx", context=400) as other:
        assert (len(reply.tokens), assert_replays(other, reply).finish_reason) == (5, "length")


def test_a_cancelled_reply_replays_as_far_as_it_came_and_says_so(model):
    with steps_slowed(), model.stream(ids(3), temperature=1.0, ignore_eos=True) as stream:
        next(stream)
    reply = stream.result()
    again, differences = replayed(model, stored(reply))
    assert again.tokens == reply.tokens
    assert differences == ["finish_reason ('cancelled' in the record, 'length' now)"]


def test_what_ran_on_a_plain_cache_replays_and_its_edits_stay_out_of_that(model):
    edits = [exo.Steer(1, VECTORS[0])]
    with model.prefill(ids(8)) as cache:
        cache.generate(**SAMPLED)
        cache.rewind(3)
        trace, reply = cache.trace("abc", edits=edits), cache.generate(edits=edits, **SAMPLED)
    assert_replays(model, reply)
    again = model.replay(stored(trace))
    assert again.positions == [17, 18, 19]
    assert_close(again.logits, trace.logits)
    assert [each for each in model.caches() if each.kind != "prefix"] == []


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda cache: cache.evict([2]), "had rows evicted"),
        (lambda cache: cache.evict([2], layers=[1], heads=[0]), "had rows evicted"),
        (lambda cache: cache.write(0, keys=cache.keys(0) * 2), "written"),
        (lambda cache: cache.extend([5], edits=[exo.Ablate(1)]), "made with edits"),
    ],
)
def test_what_ran_on_a_changed_cache_says_why_it_cannot_be_replayed(model, change, why):
    with model.prefill(ids(8)) as cache:
        change(cache)
        results = cache.trace([1]), cache.generate(**SAMPLED)
    for result in results:
        assert why in result.record["unreplayable"]
        with pytest.raises(exo.RequestError, match=f"cannot be replayed, since .*{why}"):
            model.replay(stored(result))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": "other"}, "is no record"),
        ({"version": 2}, "version 2 .* Upgrade"),
        ({"more": 1}, "damaged: .*unknown field `more`"),
        ({"prompt_ids": []}, "damaged: .*prompt_ids"),
        ({"prompt_ids": [999]}, "outside the model's vocabulary"),
        ({"result": None}, "damaged: .*needs a `seed` and a `result`"),
        ({"options": {"temperature": -1}}, "temperature must be"),
        ({"options": {"colour": 1}}, "no option 'colour'"),
        ({"options": {"schema": "os.system"}}, "schema must be"),
        ({"options": {"tools": ["os.system"]}}, "[Tt]ool"),
        ({"edits": [{"kind": "os.system", "layer": 0}]}, "damaged: .*unknown kind 'os.system'"),
        ({"edits": [{"kind": "Hook", "layer": 0, "function": "os.system"}]}, "needs a Hook"),
        ({"edits": [{"kind": "Steer", "layer": 0, "vector": {"shape": [2**40], "base64": ""}}]}, "damaged"),
    ],
)
def test_a_bad_record_is_refused_with_the_cause(model, change, complaint):
    with pytest.raises(exo.RequestError, match=complaint):
        model.replay(json.loads(FIXTURE.read_bytes()) | change)


def test_a_replay_loads_no_model_that_a_record_names(model, agent):
    before = exo.models()
    record = model.generate("Hi", **SAMPLED).record
    record["model"]["source"] = "someone/else"
    assert (model.replay(record).tokens, exo.models()) == (record["result"]["tokens"], before)


def places(data, path=()):
    yield from [path] * bool(path)
    for key, value in (
        data.items() if isinstance(data, dict) else enumerate(data[:1]) if isinstance(data, list) else ()
    ):
        yield from places(value, (*path, key))


LEAVES = st.none() | st.booleans() | st.integers(-3, 9) | st.just(2**70) | st.floats() | st.text(max_size=3)


@pytest.mark.slow
@settings(max_examples=150, deadline=None)
@given(
    path=st.deferred(lambda: st.sampled_from(list(places(json.loads(FIXTURE.read_bytes()))))),
    value=LEAVES | st.lists(LEAVES, max_size=2) | st.dictionaries(st.sampled_from(["kind", "a"]), LEAVES),
)
def test_any_damage_to_a_record_gives_a_reply_or_a_refusal(model, path, value):
    holder = record = json.loads(FIXTURE.read_bytes())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    try:
        outcome = replayed(model, record)[0]
    except exo.RequestError as error:
        outcome = error
    assert "Traceback" not in str(outcome)
