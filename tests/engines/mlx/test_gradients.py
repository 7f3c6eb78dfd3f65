"""The gradient by every site that is served, against finite differences of the ordinary forward pass."""

import pytest

from exo_jupyter.engines.gradient_limit import Room
from exo_jupyter.engines.mlx import blas, gradients
from exo_jupyter.protocol.errors import RequestError
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint, write_checkpoint
from tests.engines.mlx.pipeline import load_shard, load_shards
from tests.engines.mlx.test_survey import with_own_code
from tests.engines.mlx.test_sweep import every_architecture, shape_of
from tests.engines.slopes import Shards, check_gradients

REFUSED = {"deepseek_v41", "iquestloopcoder", "nanbeige+looped"}  # docs/gradients.md has the same list


def shards_of(folder, edges, **options):
    return Shards(load_shards(folder, edges, **options), edges)


@every_architecture({"gemma2", "gpt_oss", "lfm2"})
def test_every_gradient_is_the_slope_of_the_forward_pass(name, tmp_path):
    n_layers, cuts = shape_of(name)
    # Noise in a constant would put a jump into apertus's activation.
    weights = random_weights(config := config_of(name))
    weights |= {key: 0 * each for key, each in weights.items() if key.endswith("act_fn.eps")}
    model = shards_of(save_checkpoint(tmp_path, config, weights), [0, *cuts[1:2], n_layers])
    if name in REFUSED:
        with pytest.raises(RequestError, match="This model has no gradients: its layers"):
            model.gathered()
    else:
        check_gradients(model)


@pytest.mark.parametrize("is_large", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("name", "bits"), [("llama+tied", None), ("mixtral", 4), ("mixtral", None)])
def test_gradients_pass_matrices_of_any_size_and_kind(name, bits, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(blas, "_SMALLEST", 1)
        monkeypatch.setattr(blas, "_BLOCK", 1500)
    folder = write_checkpoint(name, tmp_path, hidden_size=64, num_hidden_layers=2)
    check_gradients(shards_of(folder, [0, 2], bits=bits), layers=[0])


def test_the_limit_counts_every_expert_where_the_router_is_probed(tmp_path, monkeypatch):
    monkeypatch.setattr(gradients, "_room", lambda: Room(20_000_000, is_cpu=True))
    engine = load_shard(write_checkpoint("mixtral", tmp_path, num_experts=64, num_local_experts=64), range(4))
    engine.check_gradient(60)
    with pytest.raises(RequestError, match="or leave out the router"):
        engine.check_gradient(60, routed=True)


def test_what_could_cut_a_gradient_is_refused(tmp_path):
    folder = write_checkpoint("llama", tmp_path)
    with pytest.raises(RequestError, match="cache_bits"):
        load_shard(folder, range(4), cache_bits=8).check_gradient(5)
    with pytest.raises(RequestError, match=r"The prompt has 9,000 tokens, and a gradient can take \d"):
        load_shard(folder, range(4)).check_gradient(9000)
    with pytest.raises(RequestError, match="own code"):
        load_shard(with_own_code(tmp_path / "own"), range(4), trust_remote_code=True).check_gradient(5)
