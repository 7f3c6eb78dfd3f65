"""Every architecture's matrices and gradients are right, or are refused.

The references are the checkpoint's files, autograd in unsplit transformers, and finite differences.
"""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.driver import shard_of
from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.gradient_limit import Room
from exo_jupyter.protocol.errors import LoadError, RequestError
from tests.engines.matrix_checks import matrices_of, not_in_the_files, unlike_their_sites
from tests.engines.reference import stored
from tests.engines.slopes import TOKENS, Gatherer, Shards, is_slope
from tests.engines.torch.site_checks import Model
from tests.support.engines import needs

pytestmark = [pytest.mark.slow, needs("torch")]

# Interleaved queries, keys and values, in attention of its own; and gated queries, recurrence and experts.
_QUICK = {"bloom", "qwen3_next"}
_TYPES = _QUICK | {name for name, verdict in stored.verdicts("torch").items() if verdict.outcome == "right"}
# These have a gradient, and a matrix for each site. Any other may be refused, but must not be wrong.
_COMPLETE = _QUICK | {
    "bart",
    "codegen",
    "cohere2",
    "deepseek_v3",
    "falcon",
    "gemma2",
    "gemma3",
    "gemma4_text",
}
_COMPLETE |= {"gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granitemoe", "jamba", "lfm2"}
_COMPLETE |= {
    "llama",
    "llama4_text",
    "mamba",
    "mixtral",
    "mpt",
    "olmo2",
    "opt",
    "persimmon",
    "phi3",
    "phimoe",
}
# Zamba's files have one copy of what layers share. transformers resets a row of the others' embeddings.
_UNLIKE_THEIR_FILES = {"youtu", "zamba", "zamba2", "zaya"}


def tiny_checkpoint(model_type, folder):
    from tests.engines.reference import on_torch

    on_torch.make(model_type, folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in _QUICK else pytest.mark.exhaustive) for name in sorted(_TYPES)
    ],
)
def loaded(request, tmp_path_factory):
    folder = tiny_checkpoint(request.param, tmp_path_factory.mktemp("inside") / request.param)
    return request.param, folder, Model(folder)


def test_each_matrix_is_in_the_files_and_makes_its_activations(loaded):
    name, folder, model = loaded
    before = model.run(0, TOKENS)
    found, refused = matrices_of(model)
    assert not (refused and name in _COMPLETE)
    assert_array_equal(model.run(0, TOKENS), before)
    assert name in _UNLIKE_THEIR_FILES or not not_in_the_files(found, folder)
    # Its tiny keys are the file's, but the gains of its norm blur their likeness.
    assert unlike_their_sites(found, model) <= ({"key"} if name == "megatron-bert" else set())


@pytest.mark.exhaustive
def test_each_matrix_is_that_of_the_mlx_engine(loaded):
    _, folder, model = loaded
    try:
        theirs, _ = matrices_of(Model(folder, "mlx"))
    except (LoadError, Unsupported):
        pytest.skip("The mlx engine declines it.")
    ours, _ = matrices_of(model)
    for place in ours.keys() & theirs.keys():
        assert_array_equal(ours[place], theirs[place], str(place))


def test_each_gradient_is_that_of_unsplit_transformers(loaded):
    from tests.engines.torch.autograd_reference import Autograd

    name, folder, model = loaded
    shards, noise = Shards(model.engines, model.edges), np.random.default_rng(1)
    try:
        probe = shards.gathered()
    except RequestError as error:
        if name in _COMPLETE or not str(error).startswith("This model has no gradients: "):
            raise
        pytest.skip(str(error))
    reference = Autograd(folder)
    points = shards.served()
    for point in points:
        # transformers has no tensor for the weights of experts that were not chosen.
        is_equal = (
            None if point[0] == "router" else reference.has(probe.values[point], probe.gradients[point])
        )
        assert is_slope(shards, probe, point, noise) if is_equal is None else is_equal, point
    # Autograd would share a cut that the model's code makes. Some directions are too curved for any step.
    for point in points[:1]:
        assert sum(is_slope(shards, probe, point, noise) for _ in range(3)) >= 2, point


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_checkpoint("gpt2", tmp_path_factory.mktemp("inside") / "gpt2")


@pytest.fixture(scope="module")
def narrow(gpt2):
    return shard_of("torch", gpt2, range(4), dtype="bfloat16")


def test_a_fused_and_transposed_matrix_is_taken_apart_in_bfloat16(gpt2, narrow):
    from safetensors.numpy import load_file

    tensors = load_file(gpt2 / "model.safetensors")  # their values are exact in bfloat16
    fused, down = (tensors[f"transformer.h.2.{name}.weight"] for name in ("attn.c_attn", "mlp.c_proj"))
    wanted = dict(zip(("query", "key", "value"), np.split(fused.T, 3), strict=True)) | {"mlp_output": down}
    for role, matrix in wanted.items():
        for rows in (slice(None), slice(5, 9), slice(7, 7)):
            assert_array_equal(narrow.matrix(role, 2, rows), matrix[rows], strict=True)


def test_the_ends_of_a_tied_model_are_its_table_of_tokens(gpt2, narrow):
    from safetensors.numpy import load_file

    table = load_file(gpt2 / "model.safetensors")["transformer.wte.weight"]
    assert_array_equal(narrow.matrix("embedding", 0), table)
    assert_array_equal(narrow.matrix("unembedding", 3), table)


def test_a_backward_pass_in_bfloat16_is_near_and_leaves_no_graph(gpt2, narrow):
    import torch

    from tests.engines.torch.autograd_reference import Autograd

    with torch.no_grad():  # the caller's mode must not matter
        probe = Shards([narrow], [0, 4]).gathered()
    gc.collect()
    assert not [each for each in gc.get_objects() if isinstance(each, torch.Tensor) and each.requires_grad]
    point = "embedding", 0
    assert Autograd(gpt2).has(probe.values[point], probe.gradients[point], tolerance=0.1)
    narrow.free(0)
    with pytest.raises(KeyError):
        narrow.backward(0, 3, Gatherer([]), ())


def test_a_long_prompt_is_refused_by_the_free_memory(narrow, monkeypatch):
    from exo_jupyter.engines.torch.gradients import backpropagator

    monkeypatch.setattr(backpropagator, "_room", lambda _: Room(2_000_000, is_cpu=True))
    narrow.check_gradient(10)
    with pytest.raises(RequestError, match=r"The prompt has 60 tokens, and a gradient can take [1-5]\d here"):
        narrow.check_gradient(60)


def test_code_that_cuts_a_gradient_or_has_none_is_refused(gpt2, monkeypatch):
    import torch
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    engine, forward = shard_of("torch", gpt2, range(2)), GPT2MLP.forward
    monkeypatch.setattr(GPT2MLP, "forward", torch.no_grad()(forward))
    with pytest.raises(RequestError, match="the code of layer 0 hides some of its values from autograd"):
        engine.check_gradient(5)
    monkeypatch.setattr(GPT2MLP, "forward", lambda mlp, x: forward(mlp, x).exp().mul_(2))
    with pytest.raises(RequestError, match="PyTorch cannot differentiate layer 0"):
        engine.check_gradient(5)


def _without_grad(x):
    import torch

    with torch.no_grad():
        return x.float() * 2  # which is `x` itself


def _written_into_a_view(x):
    result = x * 2
    result[:1].add_(x.detach()[:1])
    return result


def _assigned(x):
    result = x.new_zeros(3)
    result[:] = x.detach()
    return result + x


@pytest.mark.parametrize(
    ("code", "is_cut"),
    [
        (lambda x: x + x.detach().sin(), True),
        (lambda x: x + x.data, True),
        (lambda x: x * x.sum().item(), True),
        (lambda x: x + _without_grad(x), True),
        (_written_into_a_view, True),
        (_assigned, True),
        (lambda x: x[x.detach().argsort()], False),
        (lambda x: (_without_grad(x) > 1) * x + x.new_ones(3), False),
    ],
)
def test_a_value_that_autograd_misses_is_noticed_and_a_choice_is_not(code, is_cut):
    import torch

    from exo_jupyter.engines.torch.gradients.severed import SeveredValues

    with SeveredValues() as severed:
        result = code(torch.arange(3.0, requires_grad=True))
    assert severed.reach([result]) == is_cut
