"""The tinygrad engine against transformers' recorded logits, and what it does to the machine."""

import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.tinygrad.survey import MODEL_TYPES
from exo_jupyter.protocol.errors import LoadError
from tests.engines.cpu import tiny
from tests.support.engines import needs

REFERENCE = np.load(Path(tiny.__file__).with_name("reference.npz"))
VARIANTS = [name for name, (family, _) in tiny.VARIANTS.items() if family in MODEL_TYPES]
VARIANTS.remove("interleaved")
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
pytestmark = needs("tinygrad")

# Runs one token, and prints whatever reached beyond the process.
WATCHED = """
import json, sys
from pathlib import Path
from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint

checkpoint, seen = Checkpoint(Path(sys.argv[1])), set()

def watch(event, arguments):
    if event == "subprocess.Popen":
        seen.add(Path(arguments[0]).name)
    elif event.startswith(("socket.", "sqlite3.", "urllib.", "pickle.", "os.fork")):
        seen.add(event)

sys.addaudithook(watch)
from exo_jupyter.engines.tinygrad.engine import TinygradEngine
engine = TinygradEngine(checkpoint, Shard(range(4)), lambda *_: None)
(logits,) = engine.forward([Segment(0, 0, [int(sys.argv[2])], [0])])
import psutil
print(json.dumps([sorted(seen), len(psutil.Process().children()), logits[0].tolist()]))
"""


def load(folder, layers=range(4)):
    from exo_jupyter.engines.tinygrad.engine import TinygradEngine

    return TinygradEngine(Checkpoint(folder), Shard(layers), lambda *_: None)


def run(engines, sequence, start, tokens):
    result = None
    for engine in engines:
        (result,) = engine.forward([Segment(sequence, start, tokens, range(len(tokens)), result)])
    return result


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=slow if name == "mixed" else exhaustive) for name in VARIANTS]
)
def test_two_shards_give_transformers_logits(tmp_path, variant):
    folder = tiny.write(tmp_path, *tiny.model(variant))
    engines = [load(folder, layers) for layers in (range(1), range(1, 4))]
    chunks = pairwise([0, 17, 40, 41, 148, 149, 150])
    logits = np.concatenate([run(engines, 0, start, tiny.TOKENS[start:end]) for start, end in chunks])
    np.testing.assert_allclose(logits[tiny.ROWS], REFERENCE[variant], atol=1e-4, rtol=0)


@slow
def test_a_shard_reads_no_other_file_and_names_a_missing_one(tmp_path):
    config, tensors = tiny.model("mixed")
    folder = tiny.write(tmp_path, config, tensors, n_files=4)
    for number in (0, 3):
        (folder / f"model-{number}.safetensors").unlink()
    own = sum(array.size for name, (_, array) in tensors.items() if ".layers.1." in name)
    assert load(folder, range(1, 2)).weight_bytes == 4 * own
    with pytest.raises(LoadError, match=r"model-3\.safetensors"):
        load(folder, range(3, 4))


@slow
def test_one_sequence_of_nans_leaves_no_trace_in_the_next(tmp_path):
    config, tensors = tiny.model("mixed")
    unused = next(token for token in range(37) if token not in tiny.TOKENS[:2])
    tensors["model.embed_tokens.weight"][1][unused] = np.nan
    engines = [load(tiny.write(tmp_path, config, tensors))]
    assert np.isnan(run(engines, 0, 0, [unused] * 20)).all()
    np.testing.assert_allclose(run(engines, 1, 0, tiny.TOKENS[:2]), REFERENCE["mixed"][:2], atol=1e-4)


@exhaustive
def test_it_starts_only_the_compiler_and_writes_nothing_whatever_the_environment_says(tmp_path):
    folder, home = tiny.write(tmp_path / "model", *tiny.model("llama")), tmp_path / "home"
    home.mkdir()
    foreign = {"CC": "gcc", "DEBUG": "true", "IMAGE": "python:3.12", "DEV": "yes", "PARALLEL": "2"}
    environment = os.environ | foreign | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(home))
    command = [sys.executable, "-c", WATCHED, folder, str(tiny.TOKENS[0])]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    seen, children, logits = json.loads(output)
    assert (seen, children) == (["clang"], 0)
    assert {each.name for each in home.iterdir()} <= {"exo-jupyter"}
    np.testing.assert_allclose(logits, REFERENCE["llama"][0], atol=1e-4)
