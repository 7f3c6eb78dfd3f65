"""Configs as they are published, which transformers' classes would refuse for something without effect."""

import pytest

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.description import describe
from tests.engines.reference import tiny
from tests.engines.reference.conftest import _no_kernel_compiler  # noqa: F401

FULL, SLIDING = "full_attention", "sliding_attention"
TEXT = {"text_config": {"model_type": "mistral"}}
# As in Kanana 1.5 2.1B, the heads do not divide the hidden size.
UNEVEN = {"hidden_size": 32, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
UNEVEN |= {"num_hidden_layers": 1, "intermediate_size": 16, "vocab_size": 64}
UNEVEN_SHAPES = {
    **dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (64, 32)),
    "model.norm.weight": (32,),
    **{
        f"model.layers.0.{name}.weight": shape
        for name, shape in {
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (32,)),
            **dict.fromkeys(
                ("self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"), (16, 32)
            ),
            "self_attn.q_proj": (48, 32),
            "self_attn.o_proj": (32, 48),
            "mlp.down_proj": (32, 16),
        }.items()
    },
}


@pytest.mark.parametrize(
    ("model_type", "written", "meant"),
    [
        ("deepseek_v3", {"routed_scaling_factor": 1}, {"routed_scaling_factor": 1.0}),  # GigaChat 3.1
        ("qwen3_moe", {"router_aux_loss_coef": 0, "use_cache": None}, {"router_aux_loss_coef": 0.0}),
        ("llama", {"max_position_embeddings": 32768.0}, {"max_position_embeddings": 32768}),
        ("mistral3", TEXT | {"vision_config": {"model_type": "unknown"}}, TEXT),
        ("mistral3", {"text_config": {"rms_norm_eps": 1}}, {"text_config": {"rms_norm_eps": 1.0}}),
        ("qwen3", {"num_hidden_layers": 2, "layer_types": [FULL] * 28}, {"num_hidden_layers": 2}),  # F2LLM v2
    ],
)
def test_a_config_with_only_one_meaning_is_read_so(model_type, written, meant):
    assert describe({"model_type": model_type} | written) == describe({"model_type": model_type} | meant)


@pytest.mark.parametrize(
    ("model_type", "written", "named"),
    [
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps"),
        ("llama", {"rms_norm_eps": True}, "rms_norm_eps"),
        ("llama", {"num_hidden_layers": 1e9}, "num_hidden_layers"),
        ("llama", UNEVEN | {"head_dim": None}, "not a multiple"),
        ("gemma2", {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL] * 2}, "layer_types"),
    ],
)
def test_a_config_whose_meaning_is_open_is_refused(model_type, written, named):
    with pytest.raises(Unsupported, match=named):
        describe({"model_type": model_type} | written)


@pytest.mark.parametrize("engine", ["cpu", "mlx"])
def test_a_llama_with_a_head_dim_may_have_any_hidden_size(engine, tmp_path):
    """transformers accepts these sizes in a Mistral, which is a Llama but for its window."""
    llama = tiny.write(tmp_path / "llama", UNEVEN | {"model_type": "llama"}, UNEVEN_SHAPES)
    mistral = tiny.write(tmp_path / "mistral", UNEVEN | {"model_type": "mistral"}, UNEVEN_SHAPES)
    logits = [tiny.logits_of(folder, tiny.facts_of(folder), engine) for folder in (llama, mistral)]
    assert tiny.compare(*logits).outcome == "right"
