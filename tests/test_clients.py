"""The recipes of docs/clients.md, run by the real clients against `exo-jupyter serve`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from benchmarks import evaluation
from benchmarks.figures import GPT2, SMALL
from benchmarks.peers.remote import PYTHON
from benchmarks.served import served
from tests.support.programs import do_without

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

PAGE = (Path(__file__).parents[1] / "docs" / "clients.md").read_text()
# Each would otherwise call its maker, or the Hub.
OFFLINE = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
TASK = {
    "task": "capitals",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "capitals.json"}},
    "test_split": "test",
    "doc_to_text": "What is the capital of {{country}}? It is",
    "doc_to_target": "capital",
}
CHOOSING = {
    "output_type": "multiple_choice",
    "doc_to_choice": [*CAPITALS.values()],
    "metric_list": [{"metric": "acc"}],
}
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "The capital of {{country}} is",
    "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4},
    "filter_list": [
        {"name": "bare", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
    ],
    "metric_list": [{"metric": "exact_match"}],
}


@pytest.fixture(scope="module")
def server():
    if not PYTHON.exists():
        do_without("The clients are not installed: run scripts/install_peers.sh.")
    with served() as server:
        yield server


@pytest.fixture(scope="module")
def environment(server):
    key = server.run("exo.load('smollm2-135m'); print(exo.api_key())")
    path = f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}"
    own = {"OPENAI_BASE_URL": f"{server.url}exo/v1", "OPENAI_API_KEY": key, "PATH": path, "PYTHONPATH": ""}
    return os.environ | OFFLINE | own


def blocks(heading):
    return re.findall(
        r"```\w+\n(.*?)```", PAGE.partition(f"## {heading}\n")[2].partition("\n## ")[0], re.DOTALL
    )


def run(command, environment, folder):
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("source", "ranks"), [(SMALL, 1), (GPT2, 2)])
def test_the_harness_gets_the_scores_of_its_hf_back_end(server, source, ranks):
    with evaluation.harness_on(server, source, ranks=ranks) as harness:
        for task in evaluation.TASKS:
            (_, ours), (_, theirs) = harness.run(task), harness.run(task, 8)
            assert evaluation.difference(ours, theirs) < evaluation.MOST_DIFFERENCE
            assert [is_greedy for _, is_greedy, _ in ours] == [is_greedy for _, is_greedy, _ in theirs]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [(CHOOSING, ""), (CHOOSING, "--apply_chat_template"), (WRITING, "")],
    ids=["choose", "chat", "write"],
)
def test_the_harness_runs_as_the_page_says(environment, tmp_path, kind, flags):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks" / "capitals.yaml").write_text(json.dumps(TASK | kind))
    (tmp_path / "capitals.json").write_text(
        json.dumps([{"country": a, "capital": b} for a, b in CAPITALS.items()])
    )
    (command,) = blocks("lm-evaluation-harness")
    shown = run(
        ["sh", "-c", f"{command.strip()} {flags}"],
        environment | {"HF_DATASETS_CACHE": str(tmp_path)},
        tmp_path,
    )
    assert float(re.search(r"(?:acc|exact_match) *\|. *\| *([\d.]+)", shown)[1]) >= 0.75, shown


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("LangChain", ["Rome", "City(name='Paris')", "'name': 'weather', 'args': {'city': "]),
        ("LiteLLM", ["Madrid", "maximum context length is 8192 tokens"]),
        ("jupyter-ai", ["Tokyo"]),
    ],
)
def test_the_examples_run(environment, tmp_path, heading, expected):
    cells = "".join(f"shell.run_cell({each!r}).raise_error()\n" for each in blocks(heading))
    cells = f"import IPython\nshell = IPython.InteractiveShell.instance()\n{cells}"
    shown = run([PYTHON, "-c", cells], environment | {"IPYTHONDIR": str(tmp_path)}, tmp_path)
    assert [each for each in expected if each not in shown] == [], shown
