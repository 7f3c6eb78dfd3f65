"""`doctor --self-test`, with real ranks: it passes numbers that are right, and fails those that are not."""

import asyncio
import math
import re

import mlx.core as mx
import numpy as np
import pytest
from msgspec.structs import replace

import exo_jupyter as exo
from exo_jupyter.cluster import doctor
from exo_jupyter.cluster.hosts.engines import usable_engines
from exo_jupyter.cluster.selftest import trials
from exo_jupyter.cluster.selftest.checkpoint import write_checkpoint
from exo_jupyter.cluster.selftest.comparison import PROMPT_TOKENS, Reference, reply_error
from exo_jupyter.commands import cli
from exo_jupyter.protocol.llm.requests import Token
from tests.support.engines import needs
from tests.support.macs import LINUX, MAC
from tests.support.processes import descendants, eventually


def faulty_rope(x, *arguments, offset, right=mx.fast.rope, **options):
    """A device's float32 kernel that is one position out for a single token. Prompts come out right."""
    return right(x, *arguments, offset=offset + (x.dtype == mx.float32 and x.shape[-2] == 1), **options)


@pytest.fixture
def self_test(tmp_path, monkeypatch, capsys):
    """Runs the command, and returns its exit status, its marks by trial, and its output."""

    async def skipped(member):
        return "takes seconds, and is tested with the doctor"

    monkeypatch.setattr(doctor, "_engine", skipped)
    monkeypatch.setattr(doctor, "_mpi", skipped)
    monkeypatch.setattr(trials, "own_cache", lambda: tmp_path)

    def run(engines=("cpu", "mlx")):
        monkeypatch.setattr(
            trials, "usable_engines", lambda report: sorted({*usable_engines(report)} & {*engines})
        )
        status = cli.main(["doctor", "--self-test"])
        output = capsys.readouterr().out
        marks = re.findall(r"(\S) self-test +(.*? in \w+)", output)
        return status, {trial: mark for mark, trial in marks}, output

    return run


@pytest.mark.ranks_in_threads
@pytest.mark.slow
def test_a_wrong_kernel_fails_its_trial_alone_and_no_loaded_model_is_disturbed(
    self_test, tiny_folder, monkeypatch
):
    with exo.load(tiny_folder, name="self-test") as mine, mine.prefill([1, 2, 3]) as cache:
        before, logits = descendants(), cache.logits()
        monkeypatch.setattr(mx.fast, "rope", faulty_rope)
        status, marks, output = self_test()

        assert exo.models() == [mine]
        np.testing.assert_array_equal(cache.logits(), logits)
        eventually(lambda: descendants() <= before)
    assert status == 1
    assert marks == {
        "cpu on the CPU in float32": "✓",
        "cpu on the CPU in bfloat16": "✓",
        "mlx on the CPU in float32": "×",
        "mlx on the CPU in bfloat16": "✓",
        "a pipeline of 2 ranks in float32": "✓",
        "a tensor split of 2 ranks in float32": "✓",
    }, output
    assert re.search(r"wrong numbers: off by \S+ in decoding, \S+ in generation", output)
    assert "Fix: Do not trust this engine there (mlx 0." in output


@pytest.mark.exhaustive
def test_a_sound_machine_passes(self_test):
    status, marks, output = self_test()
    assert (status, list(marks.values())) == (0, ["✓"] * 6), output


@pytest.mark.ranks_in_threads
@pytest.mark.parametrize(
    ("engine", "dtypes"),
    [
        pytest.param("torch", ["float32", "bfloat16"], marks=[needs("torch"), pytest.mark.slow]),
        pytest.param("tinygrad", ["float32"], marks=[needs("tinygrad"), pytest.mark.exhaustive]),
    ],
)
def test_an_engine_that_reads_no_packed_weights_is_tried_on_the_same_model_unpacked(
    self_test, monkeypatch, engine, dtypes
):
    monkeypatch.setattr(trials, "split_trials", lambda reports: [])
    status, marks, output = self_test([engine])
    assert (status, marks) == (0, {f"{engine} on the CPU in {dtype}": "✓" for dtype in dtypes}), output


def run_on(reports):
    return asyncio.run(trials.self_test(reports, None, {}, lambda progress: None, linked=True))


@pytest.mark.exhaustive
def test_a_macs_trials_pass_on_mlx_for_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "own_cache", lambda: tmp_path)
    checks = run_on({exo.Host("localhost"): MAC})
    assert [check.outcome for check in checks] == ["ok"] * 6, checks


@pytest.mark.exhaustive
def test_a_load_that_fails_is_a_failed_check_with_its_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "own_cache", lambda: tmp_path)
    checks = run_on({exo.Host("localhost", memory="5MB"): LINUX})
    assert [(check.outcome, "short of memory" in check.detail) for check in checks] == [("failed", True)] * 4


def test_a_cache_that_cannot_be_written_to_is_a_failed_check(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(trials, "own_cache", lambda: tmp_path / "file")
    (check,) = run_on({exo.Host("localhost"): LINUX})
    assert (check.outcome, "XDG_CACHE_HOME" in check.fix) == ("failed", True)


def test_the_model_is_written_again_only_where_it_is_damaged(tmp_path):
    write_checkpoint(tmp_path)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    data, inode = weights.read_bytes(), config.stat().st_ino
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    write_checkpoint(tmp_path)
    assert (weights.read_bytes() == data, config.stat().st_ino) == (True, inode)


def test_every_engine_and_every_host_gets_its_trials():
    mac, *others = hosts = [exo.Host(name) for name in "abcdef"]
    assert [trial[1:3] for trial in trials.host_trials(mac, MAC)] == [("float32", "mlx"), ("bfloat16", "mlx")]
    assert len(trials.split_trials({mac: MAC})) == 4
    assert trials.split_trials({}) == []
    chosen = trials.split_trials({mac: MAC} | dict.fromkeys(others, LINUX))
    assert [(list(trial.hosts), trial.strategy) for trial in chosen] == [
        (group, strategy) for group in (hosts[:4], hosts[3:]) for strategy in ("pipeline", "tensor")
    ]


def test_a_reply_may_differ_only_by_a_near_tie():
    reference = Reference.read()
    rows = reference.logits[PROMPT_TOKENS - 1 : -1].astype(np.float64)
    logprobs = rows - np.log(np.exp(rows).sum(1, keepdims=True))
    reply = [Token(int(row.argmax()), "", row.max()) for row in logprobs]

    def error(first):
        return reply_error([first, *reply[1:]], PROMPT_TOKENS, reference)

    second = int(np.argsort(rows[0])[-2])
    assert error(reply[0]) < 1e-5
    assert error(Token(second, "", logprobs[0, second])) == pytest.approx(
        rows[0].max() - rows[0, second], abs=1e-5
    )
    assert error(replace(reply[0], logprob=math.nan)) == error(replace(reply[0], id=10**6)) == math.inf
    assert reply_error(reply[:-1], PROMPT_TOKENS, reference) == math.inf


@pytest.mark.exhaustive
def test_the_stored_reference_is_what_transformers_gives():
    from tests.references.make_self_test_logits import make

    made, stored = make(), Reference.read()
    assert tuple(made["tokens"]) == stored.tokens
    np.testing.assert_allclose(stored.logits, made["logits"], atol=1e-4)
