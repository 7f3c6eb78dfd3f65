"""Both engines against transformers' recorded logits."""

import mlx.core as mx
import pytest

from exo_jupyter.config.model_cards import read_card_files
from exo_jupyter.engines.cpu import families
from tests.engines.reference import converted, stored, tiny
from tests.engines.reference.configs.published import PUBLISHED


@pytest.mark.parametrize("name", stored.names())
def test_bfloat16_files_give_transformers_float32_logits(name, tmp_path):
    config, chunks, wanted = stored.checkpoint(name, tmp_path, dtype=mx.bfloat16)
    assert config == PUBLISHED.get(name, config), "Record the references again."
    facts = tiny.facts_of(tmp_path)
    on_cpu = config["model_type"] in families.MODEL_TYPES and name not in ("gpt2+scales", "llama+relu")
    assert facts.engines.keys() == ({"cpu", "mlx"} if on_cpu else {"mlx"})
    for engine in facts.engines:
        ours = tiny.logits_of(tmp_path, facts, engine, chunks)[:, stored.COLUMNS]
        assert (engine, tiny.compare(ours, wanted)) == (engine, tiny.Verdict("right"))


def test_every_card_of_the_catalog_has_its_published_settings_checked():
    checked = tuple(PUBLISHED.keys() & stored.names())
    assert [card.name for card in read_card_files().cards if not card.name.startswith(checked)] == []


def test_none_is_wrong_and_at_least_85_in_100_are_right():
    outcomes = [verdict.outcome for verdict in stored.verdicts().values()]
    assert {*outcomes} <= {"right", "refused"}
    assert outcomes.count("right") >= 0.85 * len(outcomes)


def test_on_torch_none_is_wrong_and_at_least_140_are_right_when_cut():
    verdicts = list(stored.verdicts("torch").values())
    assert {each.outcome for each in verdicts} <= {"right", "refused"}
    assert verdicts.count(tiny.Verdict("right")) >= 140


def test_the_manuals_table_is_the_sweeps():
    assert stored.PAGE.read_text() == stored.page_with_table()


@pytest.mark.parametrize("name", ["falcon_h1", "gemma3", "gpt-oss", "gpt2", "qwen3_5", "qwen3_moe"])
def test_what_mlx_lm_has_converted_stays_right_and_so_does_what_it_has_quantised(name, tmp_path):
    _, chunks, wanted = stored.checkpoint(name, tmp_path)
    assert converted.convert(tmp_path)
    facts = tiny.facts_of(tmp_path)
    for engine in facts.engines:
        ours = tiny.logits_of(tmp_path, facts, engine, chunks)
        assert (engine, tiny.compare(ours[:, stored.COLUMNS], wanted)) == (engine, tiny.Verdict("right"))
    assert converted.quantised_verdicts(tmp_path) == dict.fromkeys(facts.engines, tiny.Verdict("right"))
