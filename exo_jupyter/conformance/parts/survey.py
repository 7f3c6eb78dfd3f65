"""What an engine's declaration and its survey promise of it."""

import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from exo_jupyter.conformance.checkpoints import write
from exo_jupyter.conformance.driver import (
    Pipeline,
    Twin,
    close,
    load,
    new_sequence,
    or_skip,
    shard_of,
    survey_of,
)
from exo_jupyter.conformance.models import LAYERS, TOKENS, tiny_model
from exo_jupyter.conformance.parts.part import Part, at_any_bits, needs, only_full
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.conformance.variations import GROUPS, write_varied
from exo_jupyter.engines.base import Capability, Segment
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.registry import engine_class
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.model_spec import CacheCost, Dtype, cache_bytes

_CHUNK = 130  # the most tokens that a step has here
_IMPORTS_MODEL_CODE = """
import sys
from exo_jupyter.plugins.registry import find_plugin
find_plugin(sys.argv[1]).lack()
print("exo_jupyter.engines" in sys.modules)
"""


def _costs(model: Pipeline) -> list[CacheCost]:
    return [cost for layer in model.survey.facts.caches for cost in layer]


def _check_sizes(model: Pipeline) -> None:
    """The weights and one sequence's caches against the survey. An engine may pad its matrices a little."""
    facts, stored = model.survey.facts, (model.folder / "model.safetensors").stat().st_size
    if model.cuts and (checkpoint := Checkpoint(model.folder)).description.tied:  # both ends hold it
        stored += checkpoint.require("model.embed_tokens.weight").nbytes
    planned = stored * max(facts.weight_scale, facts.gpu_weight_scale)
    held = sum(engine.weight_bytes for engine in model.shards.values())
    assert planned / 2.2 < held < planned * 1.2  # it may hold 16 bits here, and 32 on a GPU
    sequence = new_sequence()
    model.run(sequence, 0, TOKENS[:30])
    assert 0 < sum(model.each("cache_bytes", sequence)) <= cache_bytes(_costs(model), 30, _CHUNK)


def _is_near(model: Pipeline, plain: Plain) -> bool:
    """For weights or activations of few bits. The logits have a deviation of 1.5."""
    sequence, spans = new_sequence(), [(0, 29), (29, 30)]
    logits = np.concatenate([model.run(sequence, start, TOKENS[start:end]) for start, end in spans])
    return logits.dtype == np.float32 and np.abs(logits - plain.extend(TOKENS[:30])).mean() < 0.1


class Survey(Part):
    def test_the_declaration_has_the_capabilities_of_the_class(self) -> None:
        kind = engine_class(self.engine)
        having = {each.key for each in Capability.__subclasses__() if issubclass(kind, each)}
        assert set(declaration_of(self.engine).capabilities) == having

    def test_the_declaration_imports_no_model_code(self) -> None:
        """Every kernel and server imports it."""
        command = [sys.executable, "-c", _IMPORTS_MODEL_CODE, self.engine]
        does = subprocess.check_output(command, text=True).split()[-1] == "True"
        assert not does, "It imports exo_jupyter.engines. Keep it apart from the engine and its survey."

    def test_a_plain_llama_is_accepted_from_its_headers_alone(self, tmp_path: Path) -> None:
        """Most tests are skipped if it is declined, so this one fails."""
        folder, headers = write(tmp_path / "model", *tiny_model()), tmp_path / "headers"
        whole = (folder / "model.safetensors").read_bytes()
        headers.mkdir()
        (headers / "model.safetensors").write_bytes(whole[: 8 + int.from_bytes(whole[:8], "little")])
        (folder / "model.safetensors").unlink()
        structure, facts = survey_of(self.engine, folder, headers=str(headers))
        assert (structure.n_layers, structure.vocab_size, len(facts.caches)) == (4, 320, 4)
        assert list(structure.cuts) == [cut for cut in LAYERS[1:] if cut in structure.cuts]
        assert set(structure.plain_cuts) <= set(structure.cuts)

    @only_full
    def test_every_shard_loads_from_its_own_files_alone(self, shards: Pipeline, tmp_path: Path) -> None:
        def file_of(name: str) -> int:
            return 0 if "embed" in name else 3 if (layer := layer_of(name)) is None else layer

        sequence, result = new_sequence(), None
        for ends in pairwise([0, *(cut for cut in shards.survey.structure.cuts if cut > 1), len(LAYERS)]):
            folder = write(tmp_path / str(ends[0]), *tiny_model(), file_of)
            for layer in set(LAYERS).difference(range(*ends)):
                (folder / f"model-{layer:05}.safetensors").unlink()
            engine = shard_of(self.engine, folder, range(*ends))
            (result,) = engine.forward([Segment(sequence, 0, TOKENS[:9], range(9), result)])
        close(engine.fetch(result), Plain(shards.folder).extend(TOKENS[:9]))

    @only_full
    def test_one_shard_holds_the_whole_model_in_the_memory_that_was_planned(self, shards: Pipeline) -> None:
        model = load(self.engine, shards.folder, cuts=())
        Twin(model, Plain(model.folder)).extend(TOKENS[:9]).extend([1]).reread(1)
        _check_sizes(model)
        _check_sizes(shards)

    @pytest.mark.parametrize("names", GROUPS, ids=lambda names: names[0].split(",")[0] + " etc")
    def test_a_changed_setting_is_honoured_or_declined(self, names: list[str], tmp_path: Path) -> None:
        outcome = self._try(tmp_path, names)
        if outcome != "honoured" and names[1:]:
            alone = {name: self._try(tmp_path / str(n), [name]) for n, name in enumerate(names)}
            assert [name for name in names if alone[name] == "wrong"] == [], "accepted, but not honoured"
        assert outcome != "wrong", f"{names} are accepted, but not honoured"

    def _try(self, folder: Path, names: Sequence[str]) -> str:
        given, widened = write_varied(folder, names)
        try:
            model = load(self.engine, given)
        except Unsupported:
            return "declined"
        try:
            Twin(model, Plain(widened)).extend(TOKENS[:40]).extend([1]).extend(TOKENS[40:49])
        except AssertionError:
            return "wrong"
        _check_sizes(model)
        return "honoured"

    @pytest.mark.parametrize("name", ["model.layers.2.self_attn.q_norm.weight", "model.logit_scale"])
    def test_a_tensor_that_the_config_does_not_call_for_is_declined(self, name: str, tmp_path: Path) -> None:
        config, weights = tiny_model()
        with pytest.raises(Unsupported):
            survey_of(self.engine, write(tmp_path, config, weights | {name: np.full(16, 2, np.float32)}))

    def test_an_unknown_architecture_is_declined(self, tmp_path: Path) -> None:
        with pytest.raises(Unsupported):
            survey_of(self.engine, write(tmp_path, *tiny_model(model_type="not_quite_llama")))

    def test_a_missing_tensor_is_refused_by_name(self, tmp_path: Path) -> None:
        config, weights = tiny_model()
        del weights["model.layers.2.post_attention_layernorm.weight"]
        with pytest.raises((Unsupported, LoadError), match="post_attention_layernorm"):
            load(self.engine, write(tmp_path, config, weights))

    @pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
    def test_another_dtype_is_near_the_reference(self, dtype: Dtype, tmp_path: Path) -> None:
        given, widened = write_varied(tmp_path, ["bfloat16 weights"])
        model = or_skip(load, self.engine, given, dtype=dtype)
        assert _is_near(model, Plain(widened))
        _check_sizes(model)

    @needs("quantises")
    @only_full
    def test_8_bits_are_smaller_and_near_the_reference(self, shards: Pipeline) -> None:
        model = load(self.engine, shards.folder, bits=8)
        assert _is_near(model, Plain(model.folder))
        assert model.last.weight_bytes < shards.last.weight_bytes / 2

    @at_any_bits
    def test_a_cache_takes_no_more_than_its_costs(self, shards: Pipeline) -> None:
        """Rank 0 admits requests by them. The last steps are batches, with no spare rows to pad with."""
        lengths, caches = {new_sequence(): 0 for _ in range(2)}, shards.survey.facts.caches
        for counts in ([1, 0], [30, 0], [_CHUNK, 0], [95, 2], [1, 1], [1, 1]):
            steps = [(*each, count) for each, count in zip(lengths.items(), counts, strict=True) if count]
            shards.step([Segment(sequence, at, TOKENS[:count], spare=0) for sequence, at, count in steps])
            for sequence, at, count in steps:
                lengths[sequence] = at + count
                for layers, engine in shards.shards.items():
                    costs = [cost for layer in layers for cost in caches[layer]]
                    assert 0 < engine.cache_bytes(sequence) <= cache_bytes(costs, at + count, _CHUNK)

    @only_full
    def test_a_fork_takes_no_more_than_its_costs(self, shards: Pipeline) -> None:
        model, costs = load(self.engine, shards.folder), _costs(shards)
        source, target = new_sequence(), new_sequence()
        model.run(source, 0, TOKENS[:70])
        shared = sum(cost.per_token * (70 // cost.block) * cost.block for cost in costs if cost.is_shared)
        model.each("fork", source, target, 70)
        assert model.nbytes <= 2 * cache_bytes(costs, 70, _CHUNK) - shared
        for sequence in (source, target):
            model.step([Segment(sequence, 70, [1], spare=0)])
        assert model.nbytes <= 2 * cache_bytes(costs, 71, _CHUNK) - shared
