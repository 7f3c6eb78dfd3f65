"""What the cpu engine adds to the conformance of adapters: the same bits, and fused matrices."""

import numpy as np
import pytest

from exo_jupyter.conformance.low_rank import LowRank
from exo_jupyter.engines.base import Segment
from exo_jupyter.engines.checkpoint.adapter import read_adapter
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from tests.engines.cpu import tiny
from tests.engines.cpu.driver import TOLERANCE, load, logits

MATRICES = r"_proj|c_attn|c_fc|query_key_value|dense|embed_|lm_head"


def adapted(base, adapter, **options):
    engine = load(base, **options)
    engine.load_adapter("tuned", read_adapter(adapter, Checkpoint(base)))
    return engine


def run(engine, sequence, start, stop, *others):
    own = Segment(sequence, start, tiny.TOKENS[start:stop], range(stop - start), adapter="tuned")
    return engine.forward([*others, own])[-1]


@pytest.mark.parametrize("dtype", ["float32", "auto"])
def test_no_bit_depends_on_the_batch_the_chunks_or_the_threads(dtype, tmp_path):
    base = tiny.write(tmp_path / "base", *tiny.model("float32"))
    adapter = LowRank.of(base, 0, rank=19).write_peft(tmp_path / "adapter")
    alone, busy = (adapted(base, adapter, dtype=dtype, threads=threads) for threads in (1, 3))
    others = [Segment(1, 0, tiny.TOKENS[:7], [6]), Segment(2, 0, tiny.TOKENS[:3], [2], adapter="tuned")]
    chunks = [run(busy, 0, start, stop, *others) for start, stop in [(0, 1), (1, 31), (31, 60)]]
    np.testing.assert_array_equal(np.concatenate(chunks), run(alone, 0, 0, 60))
    np.testing.assert_array_equal(logits([busy]), logits([load(base, dtype=dtype)]))


@pytest.mark.parametrize("variant", ["gpt2", "neox", "phi3", "granite", "olmoe"])
def test_a_familys_adapter_equals_its_merged_weights(variant, tmp_path):
    """The base's path is checked against transformers. These have fused, reordered or scaled matrices."""
    config, tensors = tiny.model(variant, stored=["F32"])
    flipped = {name for name in tensors if variant == "gpt2" and name.startswith("h.")}
    shapes = {name: each.shape[:: -1 if name in flipped else 1] for name, (_, each) in tensors.items()}
    lora = LowRank.seeded(shapes, 0, modules=rf"^(?!.*experts).*({MATRICES})")
    engine = adapted(tiny.write(tmp_path / "base", config, tensors), lora.write_peft(tmp_path / "adapter"))
    for name, update in lora.updates().items():
        tensors[name][1][:] += update.T if name in flipped else update
    merged = load(tiny.write(tmp_path / "merged", config, tensors))
    np.testing.assert_allclose(run(engine, 0, 0, 40), logits([merged], tiny.TOKENS[:40]), atol=TOLERANCE)
    for role in ("query", "key", "value", "output"):
        np.testing.assert_allclose(engine.matrix(role, 2, adapter="tuned"), merged.matrix(role, 2), atol=1e-6)
