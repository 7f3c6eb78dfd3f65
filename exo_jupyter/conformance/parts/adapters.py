"""What SupportsAdapters promises. The reference runs on merged weights."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

from exo_jupyter.conformance.checkpoints import write
from exo_jupyter.conformance.driver import close, load, new_sequence
from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.conformance.models import TOKENS, stored_matrix, tiny_model
from exo_jupyter.conformance.parts.part import Part, needs
from exo_jupyter.conformance.parts.weights import MATRICES
from exo_jupyter.conformance.plain import Array, Plain
from exo_jupyter.conformance.recorder import POINTS, Point, Recorder
from exo_jupyter.engines.base import (
    Segment,
)
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import PAIR_SITES, Site

VOCAB = 600  # more outputs than the cpu engine adds at a time


class Adapted:
    """A model with some adapters. `options` are those of `load`."""

    def __init__(self, engine: str, folder: Path, adapters: Mapping[str, Path], **options: Any) -> None:
        self.pipeline, base = load(engine, folder, **options), Checkpoint(folder, bits=options.get("bits"))
        self.last = self.pipeline.last
        for name, adapter in adapters.items():
            self.pipeline.each("load_adapter", name, read_adapter(adapter, base))

    def forward(
        self, jobs: Sequence[tuple[int, int, Sequence[int], str | None]], **options: Any
    ) -> list[Any]:
        """All logits, or an exception, for each (sequence, start, tokens, adapter)."""
        return self.pipeline.outcomes(
            [Segment(*job[:3], range(len(job[2])), adapter=job[3], **options) for job in jobs]
        )

    def logits(self, adapter: str | None, probe: Recorder | None = None) -> Array:
        return self.forward([(new_sequence(), 0, TOKENS[:9], adapter)], probe=probe)[0]


class Made(NamedTuple):
    base: Path
    adapters: dict[str, Path]
    merged: dict[str | None, Path]  # the base with each adapter in its weights


@cache
def _made(scratch: Path) -> Made:
    """Ranks that are less and more than a vector, in both formats, on different matrices."""
    root = scratch / "adapters"
    base = write(root / "base", *tiny_model(vocab=VOCAB))
    few = LowRank.of(base, 1, rank=3, modules=r"[13]\.(self_attn\.v|mlp\.up)_proj")
    every, layers = LowRank.of(base, 2, rank=20), LowRank.of(base, 3, rank=8, scale=1.5, modules="_proj")
    adapters = {"few": few.write_peft(root / "few"), "every": every.write_peft(root / "every")}
    adapters["layers"] = layers.write_mlx(root / "layers")
    each = {"few": few, "every": every, "layers": layers}
    merged: dict[str | None, Path] = {
        name: lora.merged(root / f"merged {name}", base) for name, lora in each.items()
    }
    return Made(base, adapters, merged | {None: base})


@cache
def _loaded(engine: str, scratch: Path) -> Adapted:
    made = _made(scratch)
    return Adapted(engine, made.base, made.adapters)


@needs("adapters")
class Adapters(Part):
    @pytest.fixture
    def made(self, scratch: Path) -> Made:
        return _made(scratch)

    @pytest.fixture
    def model(self, scratch: Path) -> Adapted:
        return _loaded(self.engine, scratch)

    def test_each_sequence_of_a_batch_has_its_own_adapter_in_prefill_decode_and_rereads(
        self, made: Made, model: Adapted
    ) -> None:
        names = ["every", None, "layers", "few", "every", None]
        plains = {new_sequence(): (Plain(made.merged[name]), name) for name in names}
        # Lanes then share products with a chunk, and the last steps have other mixes of adapters.
        for sizes in (
            [30, 5, 7, 2, 3, 1],
            [1] * 6,
            [1, 1, 3, 1, 1, 1],
            [0, 1, 1, 1, 0, 0],
            [1, 0, 0, 0, 1, 0],
        ):
            jobs = [
                (sequence, plain.length, TOKENS[sequence % 600 + plain.length :][:size], name)
                for (sequence, (plain, name)), size in zip(plains.items(), sizes, strict=True)
                if size
            ]
            for (sequence, _, tokens, _), logits in zip(jobs, model.forward(jobs), strict=True):
                close(logits, plains[sequence][0].extend(tokens))
        jobs = [
            (sequence, plain.length - 2, plain.history[-2:], name)
            for sequence, (plain, name) in plains.items()
        ]
        for (plain, _), logits in zip(plains.values(), model.forward(jobs, reread=True), strict=True):
            close(logits, plain.reread(2))

    @needs("probes")
    def test_probes_see_adapted_values_and_their_edits_reach_the_adapter(
        self, made: Made, model: Adapted
    ) -> None:
        def edit(site: Site, layer: int, values: Array, *_: Array) -> Array | None:
            return values * 0.5 if site in ("heads", "neurons", "embedding") else None

        def plain_edit(site: Site, layer: int, values: Array, _: Array) -> Array | None:
            expected[site, layer] = values
            return edit(site, layer, values)

        expected: dict[Point, Array] = {}
        left_out = {*PAIR_SITES, *model.last.describe(3).unserved}
        probe = Recorder({point for point in POINTS if point[0] not in left_out}, edit=edit)
        close(model.logits("every", probe), Plain(made.merged["every"]).extend(TOKENS[:9], plain_edit))
        assert {seen[:2] for seen in probe.seen} == probe.points
        for site, layer, values in probe.seen:
            close(values, expected[site, layer])

    @needs("probes")
    @pytest.mark.parametrize("name", ["every", "few", None])
    def test_the_lens_is_the_adapters(self, made: Made, model: Adapted, name: str | None) -> None:
        residuals = np.random.default_rng(0).standard_normal((3, 64), np.float32)
        close(
            model.last.fetch(model.last.unembed(residuals, name)), Plain(made.merged[name]).unembed(residuals)
        )

    @needs("weights")
    @pytest.mark.parametrize("name", ["every", "few", None])
    def test_the_matrices_are_the_adapters(self, made: Made, model: Adapted, name: str | None) -> None:
        for role, layer in MATRICES:
            found = model.pipeline.owner(layer).matrix(role, layer, slice(5, 23), name)
            close(found, stored_matrix(made.merged[name], role, layer)[5:23])

    def test_an_adapter_that_is_not_loaded_fails_only_its_own_segment(
        self, made: Made, model: Adapted
    ) -> None:
        sequences, plain = [new_sequence() for _ in range(3)], Plain(made.merged["few"])
        model.forward([(sequence, 0, TOKENS[:4], "few") for sequence in sequences])
        jobs = zip(sequences, ["few", "absent", "few"], strict=True)
        before, failed, after = model.forward([(sequence, 4, TOKENS[4:5], name) for sequence, name in jobs])
        assert isinstance(failed, RequestError)
        assert "'absent' is not loaded" in str(failed)
        close(np.vstack([before, after]), plain.extend(TOKENS[:5])[[4, 4]])

    def test_adapters_count_as_weights_and_take_no_more_than_was_planned(self, made: Made) -> None:
        *_, (layers, engine) = load(self.engine, made.base).shards.items()
        before, adapter = engine.weight_bytes, read_adapter(made.adapters["every"], Checkpoint(made.base))
        engine.load_adapter("every", adapter)
        assert 0.5 < (engine.weight_bytes - before) / sum(adapter.layer_bytes(4)[layers.start :]) <= 1

    def test_a_tied_head_follows_an_adapted_embedding_only_for_mlx_lm(self, tmp_path: Path) -> None:
        config, weights = tiny_model(tie_word_embeddings=True)
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
        untied = write(tmp_path / "untied", config | {"tie_word_embeddings": False}, weights)
        del weights["lm_head.weight"]
        tied = write(tmp_path / "tied", config, weights)
        table, head = (LowRank.of(untied, 1, modules=name) for name in ("embed_tokens", "lm_head"))
        adapters = {"table": table.write_peft(tmp_path / "table"), "head": head.write_peft(tmp_path / "head")}
        model = Adapted(self.engine, tied, adapters | {"both": table.write_mlx(tmp_path / "both")})
        for name, lora, base in [("table", table, untied), ("head", head, untied), ("both", table, tied)]:
            close(
                model.logits(name), Plain(lora.merged(tmp_path / f"merged {name}", base)).extend(TOKENS[:9])
            )

    def test_the_default_dtype_keeps_small_numbers_beside_a_large_one(
        self, made: Made, tmp_path: Path
    ) -> None:
        """The cpu engine then holds factors in 16 bits, where those are enough."""
        spiky = LowRank.of(made.base, 4)
        a, b = spiky.factors["model.layers.2.mlp.down_proj"]
        a[0], b[:, 0] = a[0] * 1e4, b[:, 0] / 1e4
        adapters = {"spiky": spiky.write_peft(tmp_path / "spiky"), "every": made.adapters["every"]}
        model = Adapted(self.engine, made.base, adapters, dtype="auto")
        for name, merged in [
            ("spiky", spiky.merged(tmp_path / "merged", made.base)),
            ("every", made.merged["every"]),
        ]:
            np.testing.assert_allclose(model.logits(name), Plain(merged).extend(TOKENS[:9]), atol=2e-3)
