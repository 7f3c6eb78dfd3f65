"""Packed weights, from mlx-lm's converter and from `bits=`, against stock mlx-lm in float32."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import convert
from mlx_lm.utils import load_model
from numpy.testing import assert_allclose, assert_array_equal

from exo_jupyter.conformance.checkpoints import write_tokenizer
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from tests.engines.cpu import driver, tiny
from tests.engines.cpu.tiny import decline_reason
from tests.support.engines import surveyed

TOKENS = tiny.TOKENS[:40]
TOLERANCE = 1e-3  # on logits of about 1; a product's inputs are rounded to 16 bits
_SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32}
_MIXED = {
    "q_proj": {"bits": 8, "group_size": 32},
    "k_proj": False,
    "v_proj": {"bits": 4, "group_size": 128},
    "up_proj": {"bits": 8, "group_size": 128},
    "down_proj": {"bits": 4, "group_size": 32},
}


def plain(folder, variant="llama", **settings):
    sizes = {"n_embd": 128, "n_head": 4} if variant.startswith("gpt2") else _SIZES
    tiny.write(folder / "plain", *tiny.model(variant, **sizes | settings))
    write_tokenizer(folder / "plain")
    return folder / "plain"


def converted(source, **options):
    convert(str(source), str(source.with_name("converted")), quantize=True, **options)
    return source.with_name("converted")


def mixed(path, *_):
    return _MIXED.get(path.rpartition(".")[2], True)


def stock_logits(folder):
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([TOKENS]))[0])


@pytest.fixture(scope="module")
def mixed_folder(tmp_path_factory):
    return converted(plain(tmp_path_factory.mktemp("mixed"), "mixed"), quant_predicate=mixed)


@pytest.mark.parametrize(
    ("variant", "bits", "settings"),
    [
        ("llama", 4, {}),
        ("tied", 8, {}),
        ("float16", 4, {}),
        ("float32", 8, {}),
        ("float32", 4, {"torch_dtype": "bfloat16"}),
        ("qwen2", 4, {"intermediate_size": 83}),
        ("gpt2", 8, {}),
    ],
    ids=str,
)
def test_converted_weights_and_bits_both_give_stock_logits(tmp_path, variant, bits, settings):
    source = plain(tmp_path, variant, **settings)
    folder = converted(source, q_bits=bits)
    engine = driver.load(folder)
    logits = driver.logits([engine], TOKENS)
    assert_allclose(logits, stock_logits(folder), rtol=0, atol=TOLERANCE)
    assert_array_equal(driver.logits(driver.pipeline(source, [1, 3], bits=bits), TOKENS), logits)
    assert np.abs(driver.logits([driver.load(source)], TOKENS) - logits).max() > 5 * TOLERANCE

    facts = surveyed(source, bits=bits)
    planned = sum(layer.nbytes for layer in facts.layers[1:3])
    assert driver.load(source, range(1, 3), bits=bits).weight_bytes == pytest.approx(planned, rel=0.12)


@pytest.mark.parametrize("processor", [None, "generic"])
def test_mixed_bits_and_groups_are_right_on_any_processor(mixed_folder, processor, monkeypatch):
    if processor:
        monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    whole = driver.logits([driver.load(mixed_folder)], TOKENS)
    assert_allclose(whole, stock_logits(mixed_folder), rtol=0, atol=TOLERANCE)
    split = driver.pipeline(mixed_folder, [2], threads=3)
    assert_array_equal(driver.logits(split, TOKENS, starts=[1, 3, 6, 10, 15, 21, 28]), whole)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0, 1e-38, 1e18])
def test_rounding_the_inputs_neither_hides_nor_makes_a_nan(mixed_folder, value):
    residuals = np.full((2, 128), value, np.float32)
    residuals[1], residuals[1, 70] = 1, value
    finite = np.isfinite(driver.load(mixed_folder).unembed(residuals))
    assert (finite == np.isfinite(value)).all()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"q_bits": 6}, "to 6 bits, not 4 or 8"),
        ({"quant_predicate": "mixed_4_6"}, "to 6 bits"),
        ({"q_mode": "mxfp4"}, "as mxfp4, not affine"),
    ],
)
def test_other_quantisations_are_declined(tmp_path, options, reason):
    assert reason in decline_reason(Checkpoint(converted(plain(tmp_path), **options)), "auto")


def test_a_config_that_misstates_the_bits_is_refused(tmp_path):
    folder = converted(plain(tmp_path), q_bits=4)
    config = json.loads((folder / "config.json").read_text())
    config["quantization"]["lm_head"] = {"bits": 8, "group_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=r"lm_head\.weight .* shape"):
        driver.load(folder)


def test_bits_that_cannot_be_honoured_are_refused(mixed_folder, tmp_path):
    assert Checkpoint(mixed_folder, bits=4).bits is None
    with pytest.raises(LoadError, match=r"already quantised to 4 bits.*Leave out bits=8"):
        Checkpoint(mixed_folder, bits=8)
    narrow = tiny.write(tmp_path, *tiny.model("llama"))
    with pytest.raises(LoadError, match="not multiples of 64"):
        surveyed(narrow, bits=4)
