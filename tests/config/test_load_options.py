import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from exo_jupyter import LoadError
from exo_jupyter.config.load_options import load_options
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.wire import encode

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=4
)


def options(**given):
    return load_options({"source": "org/model"} | given)


def test_two_spellings_of_the_same_load_are_equal():
    assert options() == options(engine=["auto"], restarts=2, name="model", threads=None, step_timeout=300.0)
    assert options(engine=["mlx", "mlx"]) == options(engine="mlx", ranks=np.int64(2))
    assert options(split=[1, 2, 3]).ranks == 3


def test_a_folder_becomes_absolute_and_gives_the_name(tmp_path, monkeypatch):
    (tmp_path / "my model").mkdir()
    monkeypatch.chdir(tmp_path)
    found = options(source="./my model/")
    assert (found.source, found.name, found.is_folder) == (str(tmp_path / "my model"), "my model", True)


def test_a_folder_hides_a_hub_id_only_if_it_holds_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpt2").mkdir()
    assert options(source="gpt2").source == "gpt2"
    (tmp_path / "gpt2/config.json").touch()
    assert options(source="gpt2").source == str(tmp_path / "gpt2")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"ranks": 0}, "ranks must be a whole number from 1 to 256, not 0"),
        ({"ranks": True}, "not True"),
        ({"ranks": "2"}, "not '2'"),
        ({"ranks": 2, "split": [1, 1, 1]}, "ranks asks for 2 and split asks for 3"),
        ({"split": [3, 0]}, "Each entry of split"),
        ({"split": []}, "one entry for each rank"),
        ({"engine": "gpu"}, "one of 'auto', 'cpu', 'mlx', "),
        ({"interface": "10.0.0.1"}, "a name such as 'en0', or an IPv4 subnet"),
        ({"bits": 6}, "bits must be 4, 8"),
        ({"bits": "4"}, "bits must be 4, 8"),
        ({"cache_bits": 4}, "cache_bits must be 8, 16, or None"),
        ({"restarts": -1}, "restarts must be"),
        ({"dtype": "int8"}, "'float32'"),
        ({"step_timeout": float("nan")}, "step_timeout"),
        ({"name": "a/b"}, "free of '/'"),
        ({"name": "a\nb"}, "printable"),
        ({"rank": 2}, "Did you mean 'ranks'"),
        ({"source": "--help"}, "not a Hub id"),
        ({"source": "./no/such/folder"}, "There is no folder"),
        ({"source": __file__}, "is a file"),
        ({"source": "/", "name": "root", "revision": "main"}, "has no revisions"),
    ],
)
def test_bad_options_are_named(given, message):
    with pytest.raises(LoadError, match=message):
        options(**given)


@given(st.dictionaries(st.sampled_from(LoadOptions.__struct_fields__), JSON, max_size=2))
def test_any_values_are_refused_or_fit_for_the_wire(given):
    with contextlib.suppress(LoadError):
        checked = options(**given)
        assert msgspec.msgpack.decode(encode(checked), type=LoadOptions) == checked
