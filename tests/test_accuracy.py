"""Real models through real ranks, against what transformers computes in float32."""

from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import exo_jupyter as exo
from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from tests.references.experiments import Recorded, check, named
from tests.support.engines import log_softmax, needs, needs_cpu

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
GRANITE, OLMO = "ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
PROMPTS = {
    SMOL: [{"role": "user", "content": "Why is the sky blue?"}],
    GPT2: "The lighthouse keeper had not seen a ship for 40 days, and when one finally came,",
}
PROMPTS |= {each: [{"role": "system", "content": "Be brief."}, *PROMPTS[SMOL]] for each in (GRANITE, OLMO)}
PROMPTS[PYTHIA] = PROMPTS[GPT2]
TOLERANCE = {"atol": 0.005, "rtol": 0}
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


def reference_for(source):
    return np.load(Path(__file__).with_name("references") / f"{source.split('/')[1]}.npz")


@pytest.mark.parametrize(
    ("source", "engines"),
    [
        pytest.param(SMOL, "cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(SMOL, "cpu cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(SMOL, "cpu cpu cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(SMOL, "mlx", marks=exhaustive),
        pytest.param(SMOL, "mlx mlx", marks=exhaustive),
        pytest.param(SMOL, "mlx mlx mlx", marks=exhaustive),
        pytest.param(SMOL, "cpu mlx cpu", marks=[needs_cpu, slow]),
        pytest.param(SMOL, "torch torch", marks=[needs("torch"), exhaustive]),
        pytest.param(SMOL, "mlx torch", marks=[needs("torch"), exhaustive]),
        pytest.param(SMOL, "torch mlx torch", marks=[needs("torch"), exhaustive]),
        pytest.param(GPT2, "torch mlx", marks=[needs("torch"), exhaustive]),
        pytest.param(GPT2, "cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(GPT2, "cpu cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(GPT2, "cpu cpu cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(GPT2, "mlx cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(GPT2, "mlx", marks=exhaustive),
        pytest.param(GPT2, "mlx mlx", marks=exhaustive),
        pytest.param(GPT2, "mlx mlx mlx", marks=slow),
        pytest.param(GRANITE, "cpu cpu", marks=[needs_cpu, exhaustive]),
        pytest.param(OLMO, "cpu cpu", marks=[needs_cpu, exhaustive]),
    ],
)
def test_results_equal_transformers(source, engines):
    reference, prompt = reference_for(source), PROMPTS[source]
    with exo.load(source, engine=engines.split(), dtype="float32") as model:
        assert [rank.engine for rank in model.ranks] == engines.split()
        assert model.tokenize(prompt) == reference["prompt"].tolist()

        logits = model.logits(prompt)
        np.testing.assert_allclose(logits[:, reference["columns"]], reference["logits"], **TOLERANCE)
        np.testing.assert_allclose(logits[-1], reference["last_logits"], **TOLERANCE)

        reply = model.generate(prompt, temperature=0, max_tokens=len(reference["greedy"]))
        assert reply.tokens == reference["greedy"].tolist()
        assert reply.text == reference["greedy_text"]
        np.testing.assert_allclose(reply.logprobs, reference["greedy_logprobs"], **TOLERANCE)

        check_inside(model, source)


def check_inside(model, source):
    """Loads on one, two and three ranks take turns with the edits. `references/test_live.py` has them all."""
    inside, turn = Recorded(source), len(model.ranks) - 1
    names = named(inside, "sites", "lens", "cache", "weights") + named(inside, "edit")[turn::3]
    names += named(inside, "attribution", "vocabulary")[turn : turn + 1]
    if all(rank.engine != "cpu" for rank in model.ranks):
        names += named(inside, "gradient")[turn::3] + named(inside, "gradient-through")[turn : turn + 1]
    check(model, inside, names)


@pytest.mark.parametrize(
    ("source", "engine", "dtype"),
    [
        pytest.param(PYTHIA, "mlx", "auto", marks=slow),  # which must not be its float16
        pytest.param(PYTHIA, "cpu", "auto", marks=[needs_cpu, exhaustive]),
        pytest.param(GRANITE, "mlx", "float32", marks=exhaustive),
        pytest.param(OLMO, "mlx", "float32", marks=exhaustive),
        pytest.param(SMOL, "tinygrad", "auto", marks=[needs("tinygrad"), exhaustive]),
    ],
)
def test_other_families_give_transformers_ids_and_greedy_tokens(source, engine, dtype):
    reference, prompt = reference_for(source), PROMPTS[source]
    with exo.load(source, ranks=2, engine=engine, dtype=dtype) as model:
        assert model.tokenize(prompt) == reference["prompt"].tolist()
        reply = model.generate(prompt, temperature=0, max_tokens=len(reference["greedy"]))
        assert reply.tokens == reference["greedy"].tolist()
        assert reply.text == reference["greedy_text"]
        np.testing.assert_allclose(reply.logprobs, reference["greedy_logprobs"], **TOLERANCE)


@exhaustive
@pytest.mark.parametrize("source", [GRANITE, OLMO])
def test_they_answer_with_default_options(source):
    with exo.load(source, ranks=2) as model:
        question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        assert "Paris" in model.generate(question, max_tokens=10, seed=0).text


@slow
@needs_cpu
@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=exhaustive)])
def test_the_engines_agree_on_quantised_weights(bits):
    """In float32, because bfloat16 activations alone take MLX about 0.005 away from itself."""
    reference, logprobs = reference_for(SMOL), []
    tokens = [*reference["prompt"].tolist(), *reference["greedy"].tolist()]
    folder = Path(snapshot_download(SMOL, allow_patterns=["config.json", "*.safetensors"]))
    for name in ("mlx", "cpu"):  # in one pass, which takes MLX far less time than a rank's chunks
        engine = make_engine(
            name, Checkpoint(folder, bits=bits), Shard(range(30), "float32"), lambda *_: None
        )
        (logits,) = engine.forward([Segment(0, 0, tokens, range(len(tokens)))])
        logprobs.append(log_softmax(engine.fetch(logits)))
    assert np.mean(np.sum(np.exp(logprobs[0]) * (logprobs[0] - logprobs[1]), axis=-1)) < 1e-4


def test_scores_and_the_repetition_penalty_equal_transformers():
    reference, prompt = reference_for(SMOL), PROMPTS[SMOL]
    assert reference["penalised"].tolist() != reference["greedy"].tolist()
    with exo.load(SMOL, dtype="float32") as model:
        np.testing.assert_allclose(model.score(prompt), reference["scores"], **TOLERANCE)
        reply = model.generate(prompt, repetition_penalty=1.5, max_tokens=len(reference["penalised"]))
        assert reply.tokens == reference["penalised"].tolist()
