"""Estimates the longest prompt whose gradient neither exhausts a rank's memory nor holds it up for long."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import LayerFacts

_MOST_TOKENS = 8192
# How many float32 copies a backward pass holds at its peak, as measured.
_OUTPUT_COPIES, _SCORE_COPIES, _STATE_COPIES = 12, 20, 8
_ACTIVE_EXPERTS = 8  # few models choose more
# Multiplications in one block's forward pass. On a CPU, either is about 20 s with its backward pass.
_MOST_IN_MATRICES, _MOST_IN_ATTENTION = 2e11, 5e9


class Room(NamedTuple):
    """What a rank's device has to give."""

    free_bytes: int  # now
    is_cpu: bool


class LayerCost(NamedTuple):
    """What the backward pass of a layer takes, for each token or for each pair of tokens."""

    token_bytes: int
    pair_bytes: int
    token_products: int
    pair_products: int

    @classmethod
    def of(
        cls, matrices: Iterable[Sequence[int]], state: int, facts: LayerFacts, routed: bool
    ) -> "LayerCost":
        """`matrices` are shapes: [outputs, inputs], with experts first. `state` is a recurrent one's bytes.

        `routed`: with a probe at the router, for which all experts run.
        """
        active = facts.experts if routed and facts.experts else _ACTIVE_EXPERTS
        outputs = sum(shape[-2] * (min(shape[0], active) if len(shape) > 2 else 1) for shape in matrices)
        return cls(
            4 * _OUTPUT_COPIES * outputs + _STATE_COPIES * state,
            4 * _SCORE_COPIES * facts.heads,
            outputs * facts.hidden,
            2 * facts.heads * facts.head_dim,
        )


def check_length(
    tokens: int, blocks: Sequence[Sequence[LayerCost]], kept_bytes: int, room: Room, *, routed: bool
) -> None:
    """Refuse a prompt that is too long. `kept_bytes` is what each token leaves in the forward pass."""
    if tokens > (longest := _longest_prompt(blocks, kept_bytes, room)):
        or_else = ", or leave out the router, for which all experts run" * routed
        raise RequestError(
            f"The prompt has {tokens:,} tokens, and a gradient can take {longest:,} here. Each layer "
            "runs on all of them at once, within half of the free memory and without holding up other "
            f"requests for long. Shorten it{or_else}."
        )


def _longest_prompt(blocks: Sequence[Sequence[LayerCost]], kept_bytes: int, room: Room) -> int:
    costs = {LayerCost(*map(sum, zip(*block, strict=True))) for block in blocks}

    def exceeds(cost: LayerCost, tokens: int) -> bool:
        if tokens * (kept_bytes + cost.token_bytes + tokens * cost.pair_bytes) > room.free_bytes // 2:
            return True
        share = cost.token_products / _MOST_IN_MATRICES + tokens * cost.pair_products / _MOST_IN_ATTENTION
        return room.is_cpu and tokens * share > 1

    lengths = range(1, _MOST_TOKENS + 1)
    return bisect(lengths, False, key=lambda tokens: any(exceeds(cost, tokens) for cost in costs))
