"""Loads with adapters, and of adapters: their bases, their tokenizers, their plans and their files."""

import json
import os
import shutil

import numpy as np
import pytest

import exo_jupyter as exo
from exo_jupyter.client.facade import inner
from exo_jupyter.client.rpc import connection
from exo_jupyter.cluster.service import Service
from exo_jupyter.commands import flags
from exo_jupyter.config.load_options import load_options
from exo_jupyter.conformance import checkpoints
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.protocol.messages.client import ModelRef
from tests.support import loras
from tests.support.losses import kill_rank
from tests.support.processes import eventually

pytestmark = pytest.mark.ranks_in_threads

PROMPT = list(range(40, 60))
HI = [{"role": "user", "content": "Hi"}]
OWN_TEMPLATE = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny_folder):
    """The logits with the adapter of seed 1."""
    return Plain(loras.merged(tmp_path_factory.mktemp("merged") / "tuned", tiny_folder, 1)).extend(PROMPT)


@pytest.fixture
def lora(tmp_path, tiny_folder):
    return loras.write_peft(tmp_path / "lora", tiny_folder, seed=1)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


def alone(lora, base):
    return {"source": lora}


def by_mlx_lm_with_a_relative_path(lora, base):
    os.symlink(base, "my base")
    return {"source": loras.write_mlx(lora.parent / "adapters", base, seed=1, model="my base")}


def beside_its_base(lora, base):
    loras.write_peft(lora, base, seed=1, base_model_name_or_path=str(lora))
    return {"source": shutil.copytree(base, lora, dirs_exist_ok=True)}


def with_another_base(lora, base):
    shutil.copy(base / "config.json", lora)  # as some trainers leave it
    return {"source": loras.write_peft(lora, base, seed=1, base_model_name_or_path="/gone"), "base": base}


@pytest.mark.parametrize("given", [alone, by_mlx_lm_with_a_relative_path, beside_its_base, with_another_base])
def test_an_adapter_loads_with_its_base_and_applies_by_default(given, lora, tiny_folder, tuned, monkeypatch):
    monkeypatch.chdir(lora.parent)
    with exo.load(**given(lora, tiny_folder)) as model:
        assert [(name, each.is_default) for name, each in model.adapters.items()] == [(model.name, True)]
        assert_close(model.logits(PROMPT), tuned)
        assert_close(model.prefill(PROMPT).logits(), tuned[-1])
        assert not np.allclose(model.weights.unembedding, model.weights.with_adapter(False).unembedding)
        base = Plain(tiny_folder).extend(PROMPT)
        assert_close(model.logits(PROMPT, adapter=False), base)
        assert_close(model.prefill(PROMPT[:-1], adapter=False).extend(PROMPT[-1:]), base[-1])
        assert_close(
            model.trace(PROMPT, capture=[], adapter=False).lens(tokens=[7]).logits[-1, :, 0], base[:, 7]
        )


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("/content/drive/base", "names '/content/drive/base', which is no folder here"),
        (None, "names no base"),
    ],
)
def test_a_base_that_cannot_be_found_has_a_remedy(named, message, tiny_folder, tmp_path):
    with pytest.raises(exo.LoadError, match=f"{message}.* as base="):
        exo.load(loras.write_peft(tmp_path, tiny_folder, seed=1, base_model_name_or_path=named))


def test_what_is_given_in_the_wrong_place_is_named(lora, tiny_folder, tmp_path):
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(lora / "adapter_config.json", bare)
    wide = checkpoints.write_random(tmp_path / "wide", hidden=128)
    for source, options, message in [
        (tiny_folder, {"base": tiny_folder}, "is no adapter, so it has no base"),
        (tiny_folder, {"adapters": {"a": tiny_folder}}, "has no adapter_config.json, so it is no adapter"),
        (tiny_folder, {"adapters": {"a": bare}}, "adapter 'a' cannot be used.* but no adapter_model"),
        (tiny_folder, {"adapters": [lora, f"lora={bare}"]}, "Two adapters have the name 'lora'"),
        (tiny_folder, {"adapters": {3: lora}}, "name must be a string"),
        (tiny_folder, {"adapters": 3}, "adapters must be a mapping"),
        (tiny_folder, {"draft": lora}, "It is an adapter"),
        (lora, {"base": lora}, "they do not stack"),
        (lora, {"adapters": [lora]}, "has the name 'lora'"),
        (wide, {"adapters": [lora]}, "Load it with the model that it was trained on"),
    ]:
        with pytest.raises(exo.LoadError, match=message):
            exo.plan(source, **options)


def test_the_flag_names_adapters_as_the_mapping_does(lora, tiny_folder):
    words = [str(tiny_folder), "--adapters", f"pirate={lora}", "--adapters", "lab/poet@refs/pr/1"]
    given = flags.Syntax("load", "", "", (flags.SOURCE, *flags.LOAD)).parse(words)
    adapters = {"poet": "lab/poet@refs/pr/1", "pirate": lora}
    assert load_options(given) == load_options({"source": tiny_folder, "adapters": adapters})


def as_a_whole_tokenizer(folder):
    checkpoints.write_tokenizer(folder, template=OWN_TEMPLATE)


def as_a_file(folder):
    (folder / "chat_template.jinja").write_text(OWN_TEMPLATE)


@pytest.mark.parametrize("save_template", [as_a_whole_tokenizer, as_a_file])
def test_an_adapters_own_template_is_used_or_refused(save_template, lora, tiny_folder):
    save_template(lora)
    with pytest.raises(exo.LoadError, match=r"'lora' .* trained with another chat template.* as the source"):
        exo.plan(tiny_folder, adapters=[lora])
    with exo.load(lora) as model:
        assert model.detokenize(model.tokenize(HI)) == "<Hi>"
    plain = loras.write_peft(lora.parent / "plain", tiny_folder, seed=2)
    with pytest.raises(exo.LoadError, match=r"'plain' .* another chat template"):
        exo.plan(lora, adapters=[plain])


def test_a_tokenizer_that_was_only_saved_again_is_the_models_own(lora, tiny_folder):
    def save(pieces=(), **settings):
        checkpoints.write_tokenizer(lora, pieces)
        file = lora / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings, indent=1))

    save(pad_token="[PAD]", padding_side="left")
    assert exo.plan(tiny_folder, adapters=[lora]).fits
    for change, message in [({"pieces": ["arr"]}, "vocabulary"), ({"eos_token": "<eot>"}, "start or end")]:
        save(**change)
        with pytest.raises(exo.LoadError, match=f"trained with another {message}"):
            exo.plan(tiny_folder, adapters=[lora])


def test_other_rules_for_splitting_text_are_warned_of(lora, tiny_folder):
    checkpoints.write_tokenizer(lora)
    rules = json.loads((lora / "tokenizer.json").read_text()) | {"normalizer": {"type": "NFKC"}}
    (lora / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.warns(UserWarning, match="'lora' has a tokenizer that splits some texts otherwise"):
        exo.load(tiny_folder, adapters=[lora]).unload()


def test_weights_beside_an_adapter_come_before_its_base_with_a_warning(lora, tiny_folder, tuned):
    loras.write_peft(lora, tiny_folder, seed=1, base_model_name_or_path="/gone")
    shutil.copytree(tiny_folder, lora, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="names the base '/gone'. If it was merged"), exo.load(lora) as model:
        assert_close(model.logits(PROMPT), tuned)


def test_an_adapters_code_never_runs(lora, tmp_path):
    checkpoints.write_tokenizer(lora, template=OWN_TEMPLATE)
    (lora / "tokenizer_code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    settings = json.loads((file := lora / "tokenizer_config.json").read_text())
    file.write_text(json.dumps(settings | {"auto_map": {"AutoTokenizer": ["tokenizer_code.Own"] * 2}}))
    with exo.load(lora, trust_remote_code=True) as model:
        assert model.detokenize(model.tokenize(HI)) == "<Hi>"
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["pipeline", "tensor"])
def test_the_plan_counts_all_that_adapters_take(strategy, lora, tiny_folder):
    options = {"ranks": 2, "strategy": strategy} | ({"split": [2, 2]} if strategy == "pipeline" else {})
    planned, held = [], []
    for adapters in (None, {"one": lora, "two": lora}):
        plan = exo.plan(tiny_folder, adapters=adapters, **options)
        planned.append([rank.weight_bytes for rank in plan.ranks])
        with exo.load(tiny_folder, adapters=adapters, **options) as model:
            held.append([rank.weight_bytes for rank in model.ranks])
            shown = [str(plan), model._repr_mimebundle_()["text/plain"]]
    assert (np.diff(planned, axis=0) >= np.diff(held, axis=0)).all()
    assert (np.diff(held, axis=0) > (lora / WEIGHTS).stat().st_size / 2).all()
    assert ["adapters one, two" in each for each in shown] == [True, True]


def test_other_adapters_or_files_make_another_load(lora, tiny_folder):
    with exo.load(tiny_folder, adapters=[lora]) as first:
        before = first.adapters["lora"]
        assert (before.source, before.rank, before.is_default) == (str(lora), loras.RANK, False)
        assert exo.load(tiny_folder, adapters={"lora": lora}).ranks[0].pid == first.ranks[0].pid
        with pytest.raises(exo.LoadError, match="already loaded with adapters="):
            exo.load(tiny_folder)
        loras.write_peft(lora, tiny_folder, seed=2)
        with pytest.raises(exo.LoadError, match="files that have changed since"):
            exo.load(tiny_folder, adapters=[lora])
        with exo.load(tiny_folder, adapters=[lora], replace=True) as second:
            assert second.adapters["lora"].digest != before.digest
            with pytest.raises(exo.RequestError, match="replaced"):
                first.logits(PROMPT, adapter="lora")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::exo_jupyter.RestartWarning")
def test_a_relaunch_refuses_an_adapter_that_has_changed(lora, tiny_folder):
    with exo.load(tiny_folder, adapters=[lora]) as model:
        loras.write_peft(lora, tiny_folder, seed=2)
        kill_rank(model)
        eventually(lambda: model.status == "failed")
        assert f"in {lora} has changed" in inner(model).info().error


@pytest.mark.slow
def test_a_cache_that_is_set_aside_for_a_restart_keeps_its_adapter(lora, tiny_folder, tuned, monkeypatch):
    service = Service()  # only the routes can ask a Manager for a restart
    monkeypatch.setattr(connection, "_shared", connection.Connection(service.connect()))
    try:
        with exo.load(tiny_folder, adapters=[lora]) as model:
            model.prefill(PROMPT[:-1], adapter="lora").save(lora.parent / "cache")
            cache, before = model.restore(lora.parent / "cache"), model.ranks[0].pid
            service.submit(service.manager.find(ModelRef("tiny")).restart()).result(120)
            assert_close(cache.extend(PROMPT[-1:]), tuned[-1])
            assert model.ranks[0].pid != before
    finally:
        service.close().result(30)
