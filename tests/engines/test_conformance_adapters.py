"""LoRA adapters on every engine, against the plain reference on merged weights."""

from functools import cache
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file

from exo_jupyter.conformance.checkpoints import llama, write, write_random
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.errors import RequestError
from tests.engines.conformance import TOKENS, Recorder, close, new_sequence

VOCAB = 600  # more outputs than the cpu engine adds at a time


class Adapted:
    """A model in two shards, with some adapters."""

    def __init__(self, engine_name, folder, adapters, dtype="float32", bits=None):
        base, self.shards = Checkpoint(folder, bits=bits), {}
        for layers in (range(1), range(1, 4)):
            self.last = make_engine(engine_name, base, Shard(layers, dtype), lambda *_: None)
            self.shards[layers] = self.last
            for name, adapter in adapters.items():
                self.last.load_adapter(name, read_adapter(adapter, base))

    def forward(self, jobs, probe=None, **options):
        """All logits, or an exception, for each (sequence, start, tokens, adapter)."""
        results = dict.fromkeys(range(len(jobs)))
        for layers, engine in self.shards.items():
            own = probe and probe.within(layers)
            segments = {
                n: Segment(*job, range(len(job[2])), results[n], own, adapter=adapter, **options)
                for n, (*job, adapter) in enumerate(jobs)
                if not isinstance(results[n], Exception)
            }
            results.update(zip(segments, engine.forward(list(segments.values())), strict=True))
        return [each if isinstance(each, Exception) else self.last.fetch(each) for each in results.values()]

    def logits(self, adapter, probe=None):
        return self.forward([(new_sequence(), 0, TOKENS[:9], adapter)], probe)[0]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Ranks that are less and more than a vector, in both formats, on different matrices."""
    root = tmp_path_factory.mktemp("adapters")
    base = write_random(root / "base", vocab=VOCAB)
    few = LowRank.of(base, 1, rank=3, modules=r"[13]\.(self_attn\.v|mlp\.up)_proj")
    every, layers = LowRank.of(base, 2, rank=20), LowRank.of(base, 3, rank=8, scale=1.5, modules="_proj")
    adapters = {"few": few.write_peft(root / "few"), "every": every.write_peft(root / "every")}
    adapters["layers"] = layers.write_mlx(root / "layers")
    each = {"few": few, "every": every, "layers": layers}
    merged = {name: lora.merged(root / f"merged {name}", base) for name, lora in each.items()}
    loaded = cache(lambda engine_name: Adapted(engine_name, base, adapters))
    return SimpleNamespace(base=base, adapters=adapters, merged=merged | {None: base}, loaded=loaded)


@pytest.fixture
def model(made, engine_name):
    return made.loaded(engine_name)


def test_each_sequence_of_a_batch_has_its_own_adapter_in_prefill_decode_and_rereads(made, model):
    names = ["every", None, "layers", "few", "every", None]
    plains = {new_sequence(): (Plain(made.merged[name]), name) for name in names}
    # Lanes then share products with a chunk, and the last steps have other mixes of adapters.
    for sizes in ([30, 5, 7, 2, 3, 1], [1] * 6, [1, 1, 3, 1, 1, 1], [0, 1, 1, 1, 0, 0], [1, 0, 0, 0, 1, 0]):
        jobs = [
            (sequence, plain.length, TOKENS[sequence + plain.length :][:size], name)
            for (sequence, (plain, name)), size in zip(plains.items(), sizes, strict=True)
            if size
        ]
        for (sequence, _, tokens, _), logits in zip(jobs, model.forward(jobs), strict=True):
            close(logits, plains[sequence][0].extend(tokens))
    jobs = [
        (sequence, plain.length - 2, plain.history[-2:], name) for sequence, (plain, name) in plains.items()
    ]
    for (plain, _), logits in zip(plains.values(), model.forward(jobs, reread=True), strict=True):
        close(logits, plain.reread(2))


def test_probes_see_adapted_values_and_their_edits_reach_the_adapter(made, model):
    def edit(site, layer, values, *_):
        return values * 0.5 if site in ("heads", "neurons", "embedding") else None

    def plain_edit(site, layer, values, _):
        expected[site, layer] = values
        return edit(site, layer, values)

    probe, expected = Recorder(edit=edit), {}
    probe.points = frozenset(point for point in probe.points if point[0] not in ("scores", "attention"))
    close(model.logits("every", probe), Plain(made.merged["every"]).extend(TOKENS[:9], plain_edit))
    assert {seen[:2] for seen in probe.seen} == probe.points
    for site, layer, values in probe.seen:
        close(values, expected[site, layer])


@pytest.mark.parametrize("name", ["every", "few", None])
def test_the_lens_and_the_matrices_are_the_adapters(made, model, name):
    first, weights = model.shards[range(1)], load_file(made.merged[name] / "model.safetensors")
    residuals = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    close(model.last.fetch(model.last.unembed(residuals, name)), Plain(made.merged[name]).unembed(residuals))
    rows = slice(5, 23)
    close(first.matrix("embedding", 0, rows, name), weights["model.embed_tokens.weight"][rows])
    close(model.last.matrix("unembedding", 3, rows, name), weights["lm_head.weight"][rows])
    modules = {
        "query": "self_attn.q",
        "value": "self_attn.v",
        "output": "self_attn.o",
        "mlp_output": "mlp.down",
    }
    for role, module in modules.items():
        weight = weights[f"model.layers.3.{module}_proj.weight"]
        close(model.last.matrix(role, 3, rows, name), (weight.T if "output" in role else weight)[rows])


def test_an_adapter_that_is_not_loaded_fails_only_its_own_segment(made, model):
    sequences, plain = [new_sequence() for _ in range(3)], Plain(made.merged["few"])
    model.forward([(sequence, 0, TOKENS[:4], "few") for sequence in sequences])
    jobs = zip(sequences, ["few", "absent", "few"], strict=True)
    before, failed, after = model.forward([(sequence, 4, TOKENS[4:5], name) for sequence, name in jobs])
    assert isinstance(failed, RequestError)
    assert "'absent' is not loaded" in str(failed)
    close(np.vstack([before, after]), plain.extend(TOKENS[:5])[[4, 4]])


def test_adapters_count_as_weights_and_take_no_more_than_was_planned(made, engine_name):
    engine = Adapted(engine_name, made.base, {}).last
    before, adapter = engine.weight_bytes, read_adapter(made.adapters["every"], Checkpoint(made.base))
    engine.load_adapter("every", adapter)
    assert 0.5 < (engine.weight_bytes - before) / sum(adapter.layer_bytes(4)[1:]) <= 1


def test_a_tied_head_follows_an_adapted_embedding_only_for_mlx_lm(engine_name, tmp_path):
    config, weights = llama(tie_word_embeddings=True)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    untied = write(tmp_path / "untied", config | {"tie_word_embeddings": False}, weights)
    del weights["lm_head.weight"]
    tied = write(tmp_path / "tied", config, weights)
    table, head = (LowRank.of(untied, 1, modules=name) for name in ("embed_tokens", "lm_head"))
    adapters = {"table": table.write_peft(tmp_path / "table"), "head": head.write_peft(tmp_path / "head")}
    model = Adapted(engine_name, tied, adapters | {"both": table.write_mlx(tmp_path / "both")})
    for name, lora, base in [("table", table, untied), ("head", head, untied), ("both", table, tied)]:
        close(model.logits(name), Plain(lora.merged(tmp_path / f"merged {name}", base)).extend(TOKENS[:9]))


@pytest.mark.parametrize("is_stored", [True, False])
def test_an_adapter_adds_to_quantised_weights(made, engine_name, is_stored, tmp_path):
    (config, weights), packed = llama(vocab=VOCAB), {}
    for name, weight in weights.items():
        if weight.ndim == 2:
            parts = mx.quantize(mx.array(weight), 64, 4)
            names = (name.removesuffix("weight") + part for part in ("weight", "scales", "biases"))
            packed |= dict(zip(names, map(np.array, parts), strict=True))
            weights[name] = np.array(mx.dequantize(*parts, 64, 4))
    stored = write(tmp_path / "4", config | {"quantization": {"group_size": 64, "bits": 4}}, weights | packed)
    merged = LowRank.of(made.base, 2, rank=20).merged(
        tmp_path / "merged", write(tmp_path / "32", config, weights)
    )
    folder, bits = (stored, None) if is_stored else (made.base, 4)
    model = Adapted(engine_name, folder, {"every": made.adapters["every"]}, bits=bits)
    # The cpu engine rounds the inputs of quantised matrices to 16 bits.
    np.testing.assert_allclose(model.logits("every"), Plain(merged).extend(TOKENS[:9]), atol=5e-3)


def test_the_default_dtype_keeps_small_numbers_beside_a_large_one(made, engine_name, tmp_path):
    """The cpu engine then holds factors in 16 bits, where those are enough."""
    spiky = LowRank.of(made.base, 4)
    a, b = spiky.factors["model.layers.2.mlp.down_proj"]
    a[0], b[:, 0] = a[0] * 1e4, b[:, 0] / 1e4
    adapters = {"spiky": spiky.write_peft(tmp_path / "spiky"), "every": made.adapters["every"]}
    model = Adapted(engine_name, made.base, adapters, "auto")
    for name, merged in [
        ("spiky", spiky.merged(tmp_path / "merged", made.base)),
        ("every", made.merged["every"]),
    ]:
        np.testing.assert_allclose(model.logits(name), Plain(merged).extend(TOKENS[:9]), atol=2e-3)
