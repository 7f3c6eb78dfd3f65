"""A cache that moves between `mlx` and `torch` goes on as transformers does, or is refused."""

import pytest

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError, RequestError
from tests.engines.mlx.conftest import _no_kernel_compiler  # noqa: F401
from tests.engines.reference import stored, tiny
from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]

_QUICK = ("bailing_hybrid",)  # a latent whose rotated keys the libraries order differently, and a recurrence
_ONLY_MLX = ("recurrent_gemma",)
_SHARED = [
    name for name, each in stored.verdicts().items() if each.outcome == "right" and name not in _ONLY_MLX
]
# docs/torch-engine.md has the same list.
REFUSED = {"deepseek_v2", "minicpm3", "falcon_h1", "deepseek_v32", "glm_moe_dsa", "minimax_m3_vl"}
_SAVED, _END = 11, 15  # tokens


def moves(folder, reference):
    """Whether the cache is taken in each direction. Where it is, the logits that follow must be right."""
    from tests.engines.reference.on_torch import Pipeline, structure_of

    checkpoint = Checkpoint(folder)
    layers = range(structure_of("mlx", checkpoint).n_layers)
    pair = [Pipeline(checkpoint, [0, len(layers)], [name]) for name in ("mlx", "torch")]
    if not all(each.can("save") for each in pair):
        return [False, False]
    taken = []
    for source, target in (pair, pair[::-1]):
        source.run(0, [tiny.TOKENS[:_SAVED]])
        target.each("create", 1, _SAVED, range(_SAVED))
        try:
            for layer in layers:
                target.each("write", 1, layer, source.shards[0].read(0, layer))
        except RequestError as error:
            if "another engine" not in str(error):
                raise
            taken.append(False)
            continue
        ours = target.run(1, [tiny.TOKENS[_SAVED : _SAVED + 1], tiny.TOKENS[_SAVED + 1 : _END]], _SAVED)
        assert tiny.compare(ours, reference(_END)[_SAVED:]) == tiny.Verdict("right"), target.shards[0].name
        taken.append(True)
    return taken


@pytest.mark.parametrize(
    "model_type", [x if x in _QUICK else pytest.param(x, marks=pytest.mark.exhaustive) for x in _SHARED]
)
def test_a_cache_goes_on_rightly_on_the_other_engine_or_is_refused(model_type, tmp_path):
    from tests.engines.reference.configs.causal import tiny_settings
    from tests.engines.reference.sweep import make

    # transformers' decode step passes over that limit, so `torch` refuses a checkpoint in which it binds.
    settings = {name: each for name, each in tiny_settings(model_type).items() if name != "time_step_limit"}
    *_, reference = make(model_type, settings, tmp_path)
    assert moves(tmp_path, reference) == [model_type not in REFUSED] * 2


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_so_it_does_with_every_kind_of_rope(model_type, tmp_path):
    from tests.engines.reference.configs.causal import tiny_settings
    from tests.engines.reference.sweep import variants

    moved = []
    for label, reference in variants(model_type, tiny_settings(model_type), tmp_path, "rope"):
        if all(each.outcome == "right" for each in tiny.verdicts(tmp_path, reference).values()):
            try:
                assert moves(tmp_path, reference) == [True, True], label
                moved.append(label)
            except LoadError:  # torch refuses that setting
                continue
    assert moved
