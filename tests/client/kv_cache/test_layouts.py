"""What one split and engine has made, any other takes."""

import hashlib
import json
import signal
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.client.tensor_file import TensorReader, TensorWriter
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from tests.support.caches import GREEDY, assert_close, greedy, ids
from tests.support.engines import needs, needs_cpu

FIXTURE = Path(__file__).parents[2] / "fixtures" / "cache-v1.safetensors"
SITES = ["embedding", "heads", "attention_output", "mlp_output", "residual"]

pytestmark = [pytest.mark.ranks_in_threads, needs_cpu]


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


@pytest.mark.filterwarnings("error")  # this model's numbers were never corrected
@pytest.mark.parametrize("version", ["1", "2", "2-all-weights"])
def test_each_version_of_the_format_opens(models, plain, version):
    cache = models[2].restore(FIXTURE.with_name(f"cache-v{version}.safetensors"))
    assert (cache.tokens, cache.positions) == (plain.tokens, plain.positions)
    assert_close(cache.extend([8]), plain.extend([8])[0])


def test_a_stored_file_keeps_its_edits(models, tiny_folder):
    def steered(site, layer, x, positions):
        return x + (positions == 4)[:, None] * np.arange(64) / 8 if (site, layer) == ("residual", 1) else None

    cache = models[0].restore(FIXTURE.with_name("cache-v2-edited.safetensors"))
    cache.extend([8])
    cache.rewind(1)
    assert_close(cache.logits(), Plain(tiny_folder).extend(ids(5), steered)[-1])


@pytest.mark.slow
@needs("torch")
def test_version_1_opens_on_torch(tiny_folder, plain):
    with exo.load(tiny_folder, engine="torch", ranks=2, name="torch") as model:
        assert_close(model.restore(FIXTURE).extend([7, 8]), plain.extend([7, 8])[-1])


def test_version_1_keeps_its_evicted_tokens(models, plain):
    cache = models[0].restore(FIXTURE)
    cache.rewind_to(4)
    plain.rewind(10)
    assert_close(cache.logits(), plain.next_logits())


def test_version_1_warns_if_it_ran_past_a_window_that_its_engine_did_not_apply(tmp_path, recwarn):
    folder = checkpoints.write_random(tmp_path / "tiny", model_type="mistral", sliding_window=8, layers=2)
    with exo.load(folder, engine="mlx", name="windowed") as model:
        cache = model.restore(FIXTURE.with_name("cache-v1-within-window.safetensors"))
        assert not recwarn
        assert_close(cache.extend(ids(9, 1)), model.prefill(ids(6) + ids(9, 1)).logits())
        with pytest.warns(UserWarning, match=r"rows after the first 8 are wrong: model.prefill"):
            past = model.restore(FIXTURE.with_name("cache-v1-past-window.safetensors"))
        assert_close(past.keys(0), model.prefill(past.tokens).keys(0))  # no window changes the first layer's

        # Past its window and with no history, it can be neither cut back nor rebuilt.
        expected, inner(past).watchers = (
            past.fork().extend([7]),
            [partial(signal.raise_signal, signal.SIGINT)],
        )
        with pytest.raises(KeyboardInterrupt):
            past.extend([1, 2, 3])
        inner(past).watchers = []
        assert_close(past.extend([7]), expected)


@pytest.mark.exhaustive
def test_version_1_warns_if_its_models_numbers_have_been_corrected(tmp_path):
    folder = checkpoints.write_random(tmp_path / "tiny", context=200_000, hidden_act="relu")
    written = json.loads((folder / "config.json").read_text())
    del written["eos_token_id"]
    settings = hashlib.sha256(json.dumps(written, sort_keys=True).encode()).hexdigest()[:16]
    with exo.load(folder, name="relu") as model, pytest.warns(UserWarning, match="rows may be wrong"):
        assert len(model.restore(rewritten(FIXTURE, tmp_path / "cache", settings=settings))) == 12


def rewritten(source, target, **changes):
    with source.open("rb") as file, target.open("wb") as output, tempfile.TemporaryFile() as spool:
        reader, writer = TensorReader(file, source.stat().st_size), TensorWriter(spool)
        for name in reader.entries:
            writer.add(name, reader.read(name))
        del reader.metadata["sha256"]
        writer.finish(output, reader.metadata | changes)
    return target


def test_what_a_later_release_adds_is_refused_by_name_if_it_matters(models, saved, tmp_path):
    assert len(models[0].restore(rewritten(saved, tmp_path / "later", remark="new"))) == 12
    with pytest.raises(exo.RequestError, match=r"lacks: images. Upgrade"):
        models[0].restore(rewritten(saved, tmp_path / "later", requires='["images"]'))


def test_a_file_holds_nothing_of_an_evicted_token(models, tmp_path):
    """Secrets at the end have no later row to leave a trace in, so two of them must give one file."""
    for name, secret in [("one", [201, 202, 203]), ("other", [211, 212, 213])]:
        tokens = [5, 6, 7, *secret]
        donor = models[0].trace(tokens, capture=["embedding"]).embedding
        cache = models[0].prefill(
            [*tokens, 9], edits=[exo.Patch(0, donor, site="embedding", positions=range(6))]
        )
        cache.rewind(1)
        cache.evict([3, 4, 5])
        cache.extend([8])
        cache.save(tmp_path / name)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "other").read_bytes()
    with safe_open(tmp_path / "one", "numpy") as file:
        assert file.get_tensor("all_tokens").tolist() == [5, 6, 7, -1, -1, -1, 8]


def test_a_restored_cache_goes_on_from_an_evicted_token_but_cannot_run_it_again(
    models, tmp_path, tiny_folder
):
    cache, plain = models[1].prefill(ids(12)), Plain(tiny_folder)
    plain.extend(ids(12))
    for each in cache, plain:
        each.evict([10, 11])
    cache.save(tmp_path / "cache")
    restored = models[0].restore(tmp_path / "cache")
    # So small a penalty lifts every token that it counts above all others, if its logit is positive.
    logits, held = plain.next_logits(), np.array(ids(10))
    favoured = restored.fork().generate(max_tokens=1, repetition_penalty=0.01, **GREEDY)
    assert favoured.tokens == [held[logits[held].argmax()]]
    assert restored.generate(max_tokens=3, **GREEDY).tokens == greedy(plain, 3)
    restored.rewind(3)
    with pytest.raises(exo.RequestError, match=r"at position 11, was evicted.*rewind_to"):
        restored.logits()
    restored.rewind_to(restored.positions[-1] + 1)
    assert_close(restored.logits(), Plain(tiny_folder).extend(ids(10))[-1])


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
    weights["model.embed_tokens.weight"][10, 3] *= 1.01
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
