"""An engine in a package of its own, installed beside ours, and used by programs outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from exo_jupyter.conformance.plain import Plain
from exo_jupyter.plugins.declaration import pip_install

pytestmark = pytest.mark.slow

PROMPT = [256, 5, 6, 7]
PROGRAM = f"""
import json, sys
import exo_jupyter as exo

def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except exo.ExoError as error:
        return str(error)

(found,) = (each for each in exo.list_engines() if each.name == "little")
said = dict(listed=[found.available, found.package, found.summary, found.capabilities])
with exo.load(sys.argv[1], engine="little", ranks=2) as model:
    said["ranks"] = [[rank.engine, rank.pid] for rank in model.ranks]
    said["tokens"] = list(model.generate({PROMPT}, max_tokens=12, temperature=0, ignore_eos=True).tokens)
    said["probes"] = refusal(model.trace, {PROMPT}, capture=["residual"])
    said["weights"] = refusal(lambda: model.weights.embedding)
for option, value in dict(strategy="tensor", cache_bits=8).items():
    said[option] = refusal(exo.load, sys.argv[1], engine="little", ranks=2, **{{option: value}})
print(json.dumps(said))
"""
# With neither MLX nor mlx-lm: the suite needs them for nothing.
TESTS = """
import sys
sys.modules.update(mlx=None, mlx_lm=None)

from exo_jupyter.conformance import suite_for

TestLittle = suite_for("little")
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a Python that has the package, in an empty folder, and returns what it prints."""
    root = tmp_path_factory.mktemp("outside")
    source = shutil.copytree(Path(__file__).with_name("outside"), root / "source")
    subprocess.run(
        shlex.split(pip_install("--no-index", "--target", str(root / "site"), str(source))), check=True
    )
    shutil.rmtree(source)
    path = os.pathsep.join(filter(None, [str(root / "site"), os.environ.get("PYTHONPATH")]))

    def run(folder, *arguments):
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def said(python, tiny_folder, tmp_path_factory):
    return json.loads(python(tmp_path_factory.mktemp("user"), "-c", PROGRAM, tiny_folder).splitlines()[-1])


def test_it_is_listed(said):
    assert said["listed"] == [True, "exo-little", "a plain Llama in NumPy", []]


def test_it_generates_on_two_ranks(said, tiny_folder):
    assert [engine for engine, _ in said["ranks"]] == ["little"] * 2
    assert len({pid for _, pid in said["ranks"]}) == 2
    logits = Plain(tiny_folder).extend([*PROMPT, *said["tokens"]])[len(PROMPT) - 1 : -1]
    assert (len(logits), said["tokens"]) == (12, logits.argmax(axis=-1).tolist())


def test_what_it_lacks_is_refused_by_name(said):
    assert re.search(r"the little engine has no probes \(engine=.*'mlx'", said["probes"])
    assert "the little engine has no access to weights" in said["weights"]
    assert re.search("little.*tensor parallelism", said["strategy"])
    assert "the little engine has only float32" in said["cache_bits"]


def test_three_lines_run_the_suite_for_its_core_and_nothing_else(python, tmp_path):
    (tmp_path / "test_little.py").write_text(TESTS)
    output = python(
        tmp_path, "-m", "pytest", "-v", "-rs", "-W", "error::pytest.PytestWarning", "--strict-markers"
    )
    outcomes = re.findall(r"::TestLittle::(\w+)::(.+?) (PASSED|SKIPPED)", output)
    assert {part for part, *_ in outcomes} == {"TestSurvey", "TestCore", "TestHistories"}
    skipped = [test for _, test, outcome in outcomes if outcome == "SKIPPED"]
    assert [test for test in skipped if not re.search(r"windowed|\b(16|8)\b|another_dtype", test)] == []
    assert "The little engine declines: it is no plain Llama" in output
