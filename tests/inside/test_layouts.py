"""What one split and engine has made, any other takes."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import exo_jupyter as exo
from tests.support import checkpoints
from tests.support.engines import needs_cpu
from tests.support.inside import GREEDY, assert_close, greedy, ids
from tests.support.plain import Plain

FIXTURE = Path(__file__).parents[1] / "fixtures" / "cache-v1.safetensors"
SITES = ["embedding", "heads", "attention_output", "mlp_output", "residual"]

pytestmark = needs_cpu


@pytest.fixture(scope="module")
def models(tiny_folder):
    with (
        exo.load(tiny_folder, engine="cpu", name="one") as one,
        exo.load(tiny_folder, engine="cpu", ranks=2, name="two") as two,
        exo.load(tiny_folder, engine="mlx", ranks=3, name="three") as three,
    ):
        yield one, two, three


@pytest.fixture
def saved(models, tmp_path):
    """As the fixture was made."""
    cache = models[1].prefill(ids(12))
    cache.evict([2, 3])
    cache.extend([5, 6])
    cache.save(tmp_path / "cache.safetensors")
    return tmp_path / "cache.safetensors"


@pytest.fixture
def plain(tiny_folder):
    plain = Plain(tiny_folder)
    plain.extend(ids(12))
    plain.evict([2, 3])
    plain.extend([5, 6])
    return plain


def test_captures_from_each_layout_patch_into_the_others(models):
    traces = [model.trace(ids(10), capture=[*SITES, "attention"]) for model in models]
    for trace in traces:
        assert_close(trace.attention[3], traces[0].attention[3])
        for site, layer in [("embedding", 0), *((site, layer) for site in SITES[1:] for layer in range(4))]:
            values = trace.embedding if site == "embedding" else getattr(trace, site)[layer]
            for model, own in zip(models, traces, strict=True):
                patched = model.trace(ids(10), capture=[], edits=[exo.Patch(layer, values, site=site)])
                assert_close(patched.logits, own.logits)
                assert own is not trace or np.array_equal(patched.logits, own.logits)


def test_a_file_restores_on_any_split_and_engine(models, saved, plain):
    for model in reversed(models):
        cache = model.restore(saved)
        assert (cache.tokens, cache.positions) == (plain.tokens, plain.positions)
        assert cache.generate(max_tokens=3, **GREEDY).tokens == greedy(plain, 3)
        assert_close(cache.keys(2), plain.keys(2))
        cache.save(saved)


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_format_opens(models, plain, version, recwarn):
    cache = models[2].restore(FIXTURE.with_name(f"cache-v{version}.safetensors"))
    assert any("rows may be wrong" in str(each.message) for each in recwarn) == (version == 1)
    assert (cache.tokens, cache.positions) == (plain.tokens, plain.positions)
    assert_close(cache.extend([8]), plain.extend([8])[0])


def test_a_stored_file_keeps_its_edits(models, tiny_folder):
    def steered(site, layer, x, positions):
        return x + (positions == 4)[:, None] * np.arange(64) / 8 if (site, layer) == ("residual", 1) else None

    cache = models[0].restore(FIXTURE.with_name("cache-v2-edited.safetensors"))
    cache.extend([8])
    cache.rewind(1)
    assert_close(cache.logits(), Plain(tiny_folder).extend(ids(5), steered)[-1])


def test_version_1_is_refused_only_if_it_ran_past_a_window_that_its_engine_did_not_apply(tmp_path):
    folder = checkpoints.write_random(tmp_path / "tiny", model_type="mistral", sliding_window=8, layers=2)
    with exo.load(folder, engine="mlx", name="windowed") as model:
        with pytest.warns(UserWarning, match="saved by an earlier exo-jupyter"):
            cache = model.restore(FIXTURE.with_name("cache-v1-within-window.safetensors"))
        assert_close(cache.extend(ids(9, 1)), model.prefill(ids(6) + ids(9, 1)).logits())
        with pytest.raises(exo.RequestError, match=r"rows after the first 8 are wrong. Prefill"):
            model.restore(FIXTURE.with_name("cache-v1-past-window.safetensors"))


def test_the_safetensors_library_reads_it_and_finds_no_padding(saved, plain):
    with safe_open(saved, "numpy") as file:
        assert (file.metadata()["format"], file.metadata()["version"]) == ("exo-jupyter-kv-cache", "2")
        assert file.get_tensor("positions").tolist() == plain.positions
        assert_close(file.get_tensor("layers.3.values"), plain.values(3))


def test_16_bit_caches_are_saved_as_they_are(models, tiny_folder, tmp_path):
    with exo.load(tiny_folder, engine="mlx", dtype="bfloat16", name="half") as half:
        cache = half.prefill(ids(30))
        cache.save(tmp_path / "half")
        assert b'"BF16"' in (tmp_path / "half").read_bytes()
        for model in (half, models[0]):
            assert np.array_equal(model.restore(tmp_path / "half").keys(1), cache.keys(1))


def test_a_fine_tune_refuses_its_bases_file(saved, tmp_path):
    config, weights = checkpoints.llama(context=200_000)
    weights["model.layers.2.self_attn.q_proj.weight"] *= 1.01
    with exo.load(checkpoints.write(tmp_path / "tuned", config, weights)) as tuned:
        with pytest.raises(exo.RequestError, match=r"another model: its weights differ.*Load .*tiny to"):
            tuned.restore(saved)
        assert tuned.caches() == []


def test_a_file_follows_what_the_config_means_and_not_its_spelling(saved, tmp_path):
    config, weights = checkpoints.llama(context=200_000, head_dim=16, hidden_act="silu", use_cache=False)
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    with exo.load(checkpoints.write(tmp_path / "again", config, weights)) as again:
        assert len(again.restore(saved)) == 12
    other = exo.load(checkpoints.write(tmp_path / "other", config | {"rms_norm_eps": 0.1}, weights))
    with other, pytest.raises(exo.RequestError, match=r"another model: its settings \(rms_norm_eps\) differ"):
        other.restore(saved)


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "no safetensors header"),
        (lambda data: b"not a cache at all", "no safetensors header"),
        (lambda data: data[:-1], "bytes of data, and should have"),
        (lambda data: data + b"\0", "bytes of data, and should have"),
        (lambda data: flipped(data, -100), "checksum"),
        (lambda data: flipped(data, 8), "header cannot be read"),
        (lambda data: data.replace(b"layers.1.keys", b"layers.9.keys"), "checksum"),
        (lambda data: data.replace(b"[2,12,16]", b"[2,13,16]"), "header is wrong"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"3"'), "version 3 of the format.*Upgrade"),
    ],
)
def test_a_damaged_file_is_refused(models, tmp_path, damage, message):
    (tmp_path / "damaged").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(exo.RequestError, match=message):
        models[0].restore(tmp_path / "damaged")


def test_other_files_are_refused(models, tmp_path):
    save_file({"x": np.zeros(3)}, tmp_path / "weights")
    (tmp_path / "json").write_text(json.dumps({"a": 1}))
    expected = {
        "weights": "not written by cache.save",
        "json": "damaged",
        "none": "No such",
        "": "not a file",
    }
    for name, message in expected.items():
        with pytest.raises(exo.RequestError, match=message):
            models[0].restore(tmp_path / name)


def test_a_save_that_fails_leaves_the_old_file(models, saved):
    before = saved.read_bytes()
    cache = models[0].prefill(ids(5))
    with pytest.raises(exo.RequestError, match="cannot be saved as"):
        cache.save(saved.parent / "nowhere" / "cache")
    cache.free()
    with pytest.raises(exo.RequestError, match="freed"):
        cache.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])
