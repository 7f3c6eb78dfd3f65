"""Corrections for mixtures of experts, and the routing that other families share with them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchGLU

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader, Unsupported
from exo_jupyter.engines.intercept import override
from exo_jupyter.engines.mlx.corrections.correction import (
    Config,
    Correction,
    Weights,
    activation,
    gated_mlps,
    head_size,
    named,
    renamed,
)

# mlx-lm reads these only for a kind of layer that the model may not have. Jitter is for training.
EXPERT_SETTINGS = {
    *("num_experts", "n_routed_experts", "n_shared_experts", "num_shared_experts", "num_experts_per_tok"),
    *("first_k_dense_replace", "decoder_sparse_step", "router_jitter_noise", "num_mtp_layers"),
    *("moe_latent_size", "expert_layer_period", "expert_layer_offset", "use_expert_bias"),
}
GROUPED = {"n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"}
# The authors' configs name DeepSeek V3's routing, which is the only one that either library has.
_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


def mixture(*steps: Callable[[Any, Config], None], **fields: Any) -> Correction:
    """A correction whose `modules` are these steps, and that gives the MLPs their `hidden_act`."""

    def modules(model: Any, config: Config) -> None:
        for step in (_activate, *steps):
            step(model, config)

    given = Correction(modules=modules, **fields)
    return replace(given, honours={*given.honours, *EXPERT_SETTINGS, "hidden_act"})


def grouped_mixture(*steps: Callable[[Any, Config], None], **fields: Any) -> Correction:
    """The same, for a family that routes as DeepSeek V3 does."""
    given = mixture(route_by_groups, *steps, **fields)
    return replace(given, honours={*given.honours, *GROUPED}, requires={**_SIGMOID, **given.requires})


def route_by_groups(model: Any, _: Config) -> None:
    """mlx-lm gives the groups that lost a score of 0, which may win, and never normalises a lone expert."""
    for gate in model.modules():
        if "e_score_correction_bias" in gate and ((gate.n_group or 1) > 1 or gate.top_k == 1):
            if gate.top_k * (gate.n_group or 1) > len(gate.weight) * (gate.topk_group or 1):
                raise Unsupported("its num_experts_per_tok is more than its topk_group groups hold")
            override(gate, "__call__", _route)


def weighted_sum(outputs: mx.array, shares: mx.array) -> mx.array:
    """Of the chosen experts' outputs, [..., chosen, hidden]."""
    return (outputs * shares[..., None]).sum(axis=-2).astype(outputs.dtype)


def best(scores: mx.array, count: int) -> mx.array:
    """The places of the greatest along the last axis, in no order."""
    return mx.argpartition(scores, -count, axis=-1)[..., -count:]


def _route(gate: Any, x: mx.array) -> tuple[mx.array, mx.array]:
    counts = gate.top_k, gate.n_group or 1, gate.topk_group or 1
    routing = counts, bool(gate.norm_topk_prob), gate.routed_scaling_factor
    chosen, shares = choose(x @ gate.weight.T, gate.e_score_correction_bias, *routing)
    return chosen, shares


@mx.compile  # type: ignore[untyped-decorator]
def choose(
    logits: mx.array, bias: mx.array, counts: tuple[int, int, int], normalise: bool, scale: float
) -> tuple[mx.array, mx.array]:
    """The bias only decides who is chosen. A group is as good as its two best experts."""
    top_k, groups, top_groups = counts
    scores = mx.sigmoid(logits.astype(mx.float32))
    merits = scores + bias
    if top_groups < groups:
        merits = mx.unflatten(merits, -1, (groups, -1))
        losers = best(-mx.topk(merits, 2, axis=-1).sum(axis=-1), groups - top_groups)
        merits = mx.put_along_axis(merits, losers[..., None], mx.array(-mx.inf), axis=-2).flatten(-2)
    chosen = best(merits, top_k)
    shares = mx.take_along_axis(scores, chosen, axis=-1)
    if normalise:
        shares = shares / (shares.sum(axis=-1, keepdims=True) + 1e-20)
    return chosen, shares * scale


def _activate(model: Any, config: Config) -> None:
    """mlx-lm has only SiLU."""
    if config["hidden_act"] in ("silu", "swish"):
        return
    function = activation(config, "hidden_act")
    for module in model.modules():
        if isinstance(module, SwitchGLU):
            module.activation = lambda up, gate: function(gate) * up
        elif "up_proj" in module:
            gated_mlps([module], function)


def _dbrx_arguments(config: Config) -> Config:
    experts = config["ffn_config"]
    if (power := experts["moe_normalize_expert_weights"]) != 1:
        raise Unsupported(f"its ffn_config sets moe_normalize_expert_weights to {power}, and not to 1")
    ConfigReader({"ffn_act_fn": experts["ffn_act_fn"].get("name")}).expect("ffn_act_fn", "silu")
    attention = config["attn_config"]
    return {"attn_config": attention | {"rope_theta": 10000.0, "clip_qkv": attention["clip_qkv"] or 1e30}}


def _ernie(model: Any, config: Config) -> None:
    """mlx-lm drops the bias by which experts are chosen."""

    def mix(block: Any, x: mx.array) -> mx.array:
        scores = block.gate_act(block.gate(x).astype(mx.float32))
        chosen = best(scores + block.routing_bias, block.k)
        shares = mx.take_along_axis(scores, chosen, axis=-1)
        shares = shares / mx.maximum(shares.sum(axis=-1, keepdims=True), config["moe_norm_min"])
        y = weighted_sum(block.switch_mlp(x, chosen), shares)
        return y if block.shared_experts is None else y + block.shared_experts(x)

    if config.get("moe_use_aux_free", True):
        model.cast_predicate = lambda name: not name.endswith("routing_bias")
        for block in [each for each in named(model, "mlp") if "switch_mlp" in each]:
            block.routing_bias = mx.zeros((1, config["moe_num_experts"]))
            override(block, "__call__", mix)
    else:
        ConfigReader(config).expect("moe_norm_min", 1e-12)


def _ernie_tensors(weights: Weights, config: Config) -> Weights:
    weights = renamed(weights, (r"(gate\.)?moe_statics\.e_score_correction_bias$", "routing_bias"))
    converted = any(".switch_mlp." in name for name in weights)
    if converted and config.get("moe_use_aux_free", True) and not any("routing_bias" in n for n in weights):
        raise Unsupported(
            "mlx-lm's conversion has dropped e_score_correction_bias, by which its experts are chosen "
            "(the original has it, and bits= quantises that while loading)"
        )
    return weights


def _minimax_arguments(config: Config) -> Config:
    dims = int(config["head_dim"] * config["partial_rotary_factor"])
    return {"rotary_dim": dims, "shared_intermediate_size": 0}


def _phimoe(model: Any, config: Config) -> None:
    """In mlx-lm these always have biases. Other scalings than LongRoPE would take its amplitudes."""
    ConfigReader(config["rope_parameters"]).expect("rope_type", "default", "longrope")
    for pattern, setting in [("self_attn.?_proj", "attention_bias"), ("lm_head", "lm_head_bias")]:
        for matrix in [] if config[setting] else list(named(model, pattern)):
            del matrix["bias"]


def _qwen2(model: Any, config: Config) -> None:
    """mlx-lm does not normalise the shares of the chosen experts."""

    def mix(block: Any, x: mx.array) -> mx.array:
        logits = block.gate(x)
        chosen = best(logits, block.top_k)
        shares = mx.softmax(mx.take_along_axis(logits, chosen, axis=-1), axis=-1, precise=True)
        shared: mx.array = mx.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)
        return weighted_sum(block.switch_mlp(x, chosen), shares) + shared

    for block in named(model, "mlp") if config["norm_topk_prob"] else ():
        override(block, "__call__", mix)


CORRECTIONS = {
    "dbrx": Correction(arguments=_dbrx_arguments),
    "dots1": mixture(route_by_groups, honours=GROUPED),  # its scoring_func is noaux_tc, and means sigmoid
    "ernie4_5_moe": mixture(
        _ernie,
        tensors=_ernie_tensors,
        honours={"moe_norm_min"},
        requires={"use_bias": False},  # the libraries differ in which matrices get one
    ),
    "glm4_moe": grouped_mixture(),
    "granitemoe": mixture(
        tensors=lambda weights, _: renamed(weights, (r"router\.weight$", "router.layer.weight"))
    ),
    "minimax": Correction(
        refusal="it is MiniMax-Text-01 or M1, with lightning attention, and mlx-lm's minimax is MiniMax-M2"
    ),
    "minimax_m2": mixture(
        arguments=_minimax_arguments,
        honours={"partial_rotary_factor"},
        requires={"scoring_func": "sigmoid"},
    ),
    "mixtral": mixture(head_size, honours={"head_dim"}),
    "olmoe": mixture(),
    "phimoe": mixture(
        _phimoe,
        tensors=lambda weights, _: renamed(weights, (r"\.mlp\.router\.", ".mlp.gate.")),
        honours={"input_jitter_noise"},
        requires={"num_experts_per_tok": 2},  # transformers takes two whatever this says
    ),
    "qwen2_moe": mixture(
        _qwen2, head_size, honours={"norm_topk_prob", "head_dim"}, requires={"decoder_sparse_step": 1}
    ),
    "qwen3_moe": mixture(honours={"norm_topk_prob"}),
    "solar_open": grouped_mixture(
        arguments=lambda config: {
            name: config.get(name, 0) for name in ("first_k_dense_replace", "intermediate_size")
        },
        requires={"partial_rotary_factor": 1.0},
    ),
}
