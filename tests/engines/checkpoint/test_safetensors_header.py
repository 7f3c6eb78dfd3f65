"""Weight files and saved caches share one reading of the header, and each has its own words for a fault."""

import io

import pytest
from safetensors.numpy import load

from exo_jupyter.client.tensor_file import TensorReader
from exo_jupyter.engines.checkpoint.weight_files import WeightFiles
from exo_jupyter.protocol.safetensors_header import TensorEntry, encode_header


def framed(header):
    return len(header).to_bytes(8, "little") + header


def test_the_safetensors_library_reads_the_header_that_is_written():
    header = encode_header({"a": TensorEntry("U8", (1, 3), (0, 3))}, {"format": "pt"})
    assert len(header) % 8 == 0
    assert load(header + bytes([1, 2, 3]))["a"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize(
    ("content", "as_weights", "as_cache"),
    [
        (b"", "hold no header", "has no safetensors header"),
        (framed(b"{}")[:-1], "hold no header", "has no safetensors header"),
        (framed(b""), "hold no header", "header cannot be read"),
        (framed(b"[]"), "has a damaged header", "header cannot be read"),
        (framed(b'{"a": {"dtype": "F32"}}'), "has a damaged header", "header cannot be read"),
        (framed(b'{"\xff": 1}'), "has a damaged header", "header cannot be read"),
    ],
)
def test_a_damaged_header_is_put_into_words(content, as_weights, as_cache, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(content)
    (fault,) = WeightFiles(tmp_path).damaged.values()
    assert as_weights in fault
    with pytest.raises(ValueError, match=as_cache):
        TensorReader(io.BytesIO(content), len(content))
