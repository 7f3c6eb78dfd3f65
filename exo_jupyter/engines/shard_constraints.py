"""The tensor splits that divide heads and MLP columns freely, which are the same on both engines."""

import math
from collections.abc import Collection

from exo_jupyter.protocol.model_spec import ShardConstraints, TensorSplit

_MLP_STEP = 16  # a vector of floats


def dense_split(
    *,
    heads: int,
    kv_heads: int,
    head_dim: int,
    mlps: Collection[int],
    mlp_weights: float,
    output_group: int,
    down_group: int,
    all_reduces: int = 2,
) -> TensorSplit:
    """Its tensor splits. A group is the inputs that share a scale, in a matrix divided by inputs, or 1.

    `mlps` are the layers' inner widths, and `mlp_weights` those of an average MLP for each hidden dimension.
    """
    sharing, mlp = heads // kv_heads, math.gcd(*mlps)
    step = math.lcm(sharing * head_dim, output_group) // head_dim
    attention = 2 * (heads + kv_heads) * head_dim
    constraints = ShardConstraints(
        step, mlp, math.lcm(_MLP_STEP, down_group), attention / (attention + mlp_weights)
    )
    if -(-mlp // constraints.mlp_step) < heads // step:
        width = f"its MLP is only {mlp} wide"
        if len(set(mlps)) > 1:
            width = f"the common divisor of its MLPs' widths is only {mlp}"
        reason = f"{width}, and is divided in steps of {constraints.mlp_step}"
    elif step > sharing:
        reason = (
            f"a rank holds whole quantisation groups, for which it needs {step // sharing} of the model's "
            f"{kv_heads} key-value heads"
        )
    else:
        reason = f"a rank holds whole key-value heads, and the model has {kv_heads}"
    return TensorSplit(reason, heads, constraints, all_reduces=all_reduces)
