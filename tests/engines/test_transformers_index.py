"""transformers finds the same names in the same modules, whether it makes its index or gets ours."""

import os
import subprocess
import sys
from pathlib import Path

from transformers.utils import import_utils
from transformers.utils.import_utils import create_import_structure_from_path

from exo_jupyter.engines.transformers_index import _index_of

PROGRAM = """
import sys
read = []
sys.addaudithook(lambda event, args: event == "open" and "modeling_llama" in str(args[0]) and read.append(1))
from exo_jupyter.engines.torchless import import_transformers
import_transformers()
import transformers
print(bool(read), transformers.LlamaConfig().model_type)
"""


def test_a_second_import_reads_no_models_source(tmp_path):
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "text": True}
    said = [subprocess.check_output([sys.executable, "-c", PROGRAM], **options).split() for _ in range(2)]
    assert said == [["True", "llama"], ["False", "llama"]]


def test_the_kept_index_is_transformers_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    maker = Path(import_utils.__file__)
    models = maker.parents[1] / "models"
    made = _index_of(create_import_structure_from_path, maker, models)
    kept = _index_of(None, maker, models)
    assert (kept, list(kept)) == (made, list(made))


def test_it_is_made_again_when_a_model_changes_or_the_record_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    maker, source = tmp_path / "utils/import_utils.py", tmp_path / "models/new/configuration_new.py"
    for file in (maker, source):
        file.parent.mkdir(parents=True)
        file.touch()

    def names():
        make = create_import_structure_from_path.__wrapped__
        create_import_structure_from_path.cache_clear()
        return _index_of(make, maker, tmp_path / "models")["new"][frozenset()]["configuration_new"]

    for name in ("One", "Another"):
        source.write_text(f'__all__ = ["{name}"]')
        assert names() == {name}
    (record,) = tmp_path.glob("cache/exo-jupyter/transformers/*.json")
    record.write_text("{")
    assert names() == {"Another"}
