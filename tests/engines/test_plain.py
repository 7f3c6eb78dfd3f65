"""The reference of the conformance suite and of most other tests, against transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from exo_jupyter.conformance.checkpoints import write
from exo_jupyter.conformance.driver import TOLERANCES
from exo_jupyter.conformance.models import TOKENS, model_folder
from exo_jupyter.conformance.plain import Plain
from exo_jupyter.conformance.variations import GROUPS, VARIATIONS, write_varied
from exo_jupyter.protocol.arrays import Tensor
from tests.engines.cpu import tiny
from tests.support.engines import needs

RECORDED = (
    "llama tied one-key-head head-dim biases linear llama3 rope-parameters mistral-window mistral-alternating"
)


@pytest.mark.parametrize("variant", RECORDED.split())
def test_it_gives_the_recorded_logits_however_the_tokens_arrive(tmp_path, variant):
    config, tensors = tiny.model(variant)
    weights = {name: Tensor.of(bits, "bfloat16").floats() for name, (_, bits) in tensors.items()}
    plain = Plain(write(tmp_path, config, weights))
    first = plain.extend([*tiny.TOKENS[:12], 5, 6])[:12]
    plain.fork().extend([7])
    plain.rewind(2)
    expected = np.load(Path(tiny.__file__).with_name("reference.npz"))[variant]
    assert_allclose(np.concatenate([first, plain.extend(tiny.TOKENS[12:])])[tiny.ROWS], expected, atol=1e-4)
    assert_allclose(plain.next_logits(), expected[-1], atol=1e-4)
    assert plain.tokens == tiny.TOKENS


# Storage changes no number, and a head of its own is what the model has anyway.
@pytest.mark.parametrize("name", [name for name in VARIATIONS if not re.search("weights|calls tied", name)])
def test_each_variation_shows_in_the_logits_of_its_group(tmp_path, name):
    group = next(names for names in GROUPS if name in names)
    whole, without = (
        Plain(write_varied(tmp_path / str(len(names)), names)[1]).extend(TOKENS[:40])
        for names in (group, [each for each in group if each != name])
    )
    assert np.abs(whole - without).max() > 100 * TOLERANCES[None]


@pytest.mark.slow
@needs("torch")
class TestLive:
    @pytest.mark.parametrize("names", [*GROUPS, "full", "windowed"], ids=lambda names: str(names)[:24])
    def test_it_equals_transformers_on_the_suites_models(self, tmp_path, names):
        from tests.engines.reference import oracle

        given, widened = (
            write_varied(tmp_path, names) if names in GROUPS else [model_folder(tmp_path, names)] * 2
        )
        assert_allclose(
            Plain(widened).extend(TOKENS[:50]), oracle.logits(oracle.load(given), TOKENS[:50]), atol=1e-4
        )

    def test_its_rows_are_transformers_and_eviction_is_a_mask(self, folders):
        import torch

        from tests.engines.reference import oracle

        plain, evicted, seen = Plain(folders["full"]), [0, 7, 8, 19], np.tri(30, dtype=bool)
        plain.extend(TOKENS[:20])
        plain.evict(evicted)
        seen[20:, evicted] = False
        mask = torch.tensor(np.where(seen, 0, -np.inf), dtype=torch.float32)[None, None]
        with torch.no_grad():
            output = oracle.load(folders["full"])(
                torch.tensor([TOKENS[:30]]), attention_mask=mask, use_cache=True
            )
        assert_allclose(plain.extend(TOKENS[20:30]), output.logits[0, 20:], atol=1e-4)
        assert plain.positions == sorted(set(range(30)) - set(evicted))
        layer = next(each for each in output.values() if hasattr(each, "layers")).layers[3]
        assert_allclose(plain.keys(3), layer.keys[0][:, plain.positions], atol=1e-4)
        assert_allclose(plain.values(3), layer.values[0][:, plain.positions], atol=1e-4)
