"""Shows a visitor the scores and weights of some queries, as the family's eager attention computes them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from exo_jupyter.engines.torch.attention import AttentionCall


def for_queries(call: AttentionCall, rows: torch.Tensor) -> AttentionCall:
    """The same attention in float32, for the queries with these indices alone. Its mask has -inf."""
    tokens = call.query.shape[2]

    def picked(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape[2] == tokens):
            return value
        return widened(value[:, :, rows]) if value.is_floating_point() else value[:, :, rows]

    query, key = call.query[:, :, rows].float(), call.key.float()
    mask = query.new_zeros(1, 1, 1, key.shape[2]) if call.mask is None else picked(call.mask)
    options = {name: picked(value) for name, value in call.options.items()}  # such as a bias by distance
    return replace(call, query=query, key=key, value=call.value.float(), mask=mask, options=options)


def with_rows(
    output: torch.Tensor, rows: torch.Tensor, computed: torch.Tensor, changed: torch.Tensor
) -> torch.Tensor:
    """An attention's output, [1, tokens, heads, dim], with some rows computed again.

    Where a head's weights for a query have not `changed`, [heads, rows], its output keeps its bits. The
    gradient still goes by way of `computed`.
    """
    kept = output[:, rows].detach() + (computed - computed.detach())
    return output.index_copy(1, rows, torch.where(changed.T[..., None], computed, kept).to(output.dtype))


def edit_rows(
    pairs: torch.Tensor,
    rows: torch.Tensor | None,
    edit: Callable[[torch.Tensor], torch.Tensor],
    model_dtype: torch.dtype,
) -> torch.Tensor:
    """Pass scores or weights, [..., queries, keys], through `edit` as float32 [heads, rows, keys]."""
    by_head = pairs.flatten(0, -3)
    shown = widened(by_head if rows is None else by_head[:, rows], model_dtype)
    edited = edit(shown)
    if edited is shown:
        return pairs
    edited = edited.to(pairs.dtype)
    return (edited if rows is None else by_head.index_copy(1, rows, edited)).reshape(pairs.shape)


def widened(scores: torch.Tensor, model_dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """In float32, with -inf where a model has masked a place by the lowest number of their type, or its own.

    MPT's scores are float32 whatever its type is.
    """
    lowest = max(torch.finfo(each).min for each in (scores.dtype, model_dtype))
    return scores.float().masked_fill(scores < lowest / 2, -torch.inf)
