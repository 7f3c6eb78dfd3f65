"""What the corrections for mixtures of experts share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchGLU

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.mlx.corrections.correction import Config, Correction, activation
from exo_jupyter.engines.mlx.intercept import override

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
    chosen, shares = choose(
        x @ gate.weight.T,
        gate.e_score_correction_bias,
        (gate.top_k, gate.n_group or 1, gate.topk_group or 1),
        bool(gate.norm_topk_prob),
        gate.routed_scaling_factor,
    )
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
            override(
                module,
                "__call__",
                lambda this, x: this.down_proj(function(this.gate_proj(x)) * this.up_proj(x)),
            )
