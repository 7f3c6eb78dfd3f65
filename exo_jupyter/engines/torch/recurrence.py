"""Makes the state-space mixers of Mamba and its relatives give the same however a text is chunked."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache

from exo_jupyter.engines.intercept import Model

_SCAN = "mamba2_scan_forward"  # each family's module has a function of this name


def step_mixers(model: Model) -> None:
    """Give each mixer one token at a time, once it has a state. Some begin anew if they are given more.

    The rest of a layer still runs on the whole chunk.
    """
    for mixer in _mixers(model):
        mixer.forward = partial(_stepped, mixer.forward, mixer.layer_idx)


def limit_time_steps(model: Model) -> None:
    """Make a decode step keep to `time_step_limit`, as a longer chunk does.

    Only some weights reach that limit, so no trial would be sure to show the difference.
    """
    for mixer in _mixers(model):
        code = inspect.getmodule(type(mixer))
        limit = tuple(getattr(mixer, "time_step_limit", None) or (0, math.inf))
        if limit != (0, math.inf) and (scan := getattr(code, _SCAN, None)):
            mixer.limit_before_softplus = [_before_softplus(each) for each in limit]
            if getattr(scan, "func", None) is not _limited:
                setattr(code, _SCAN, partial(_limited, scan))


def shorten_scans(model: Model, tokens: int) -> None:
    """For a dry run. A scan pads its tokens to a block of hundreds, and its time goes with their square."""
    for mixer in _mixers(model):
        if hasattr(mixer, "chunk_size"):
            mixer.chunk_size = tokens


def _mixers(model: Model) -> list[nn.Module]:
    """They all have Mamba's name for the rates at which a state decays."""
    return [each for each in model.modules() if hasattr(each, "A_log") and hasattr(each, "layer_idx")]


def _stepped(
    forward: Callable[..., Any], slot: int, hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    cache = next((each for each in (*args, *kwargs.values()) if isinstance(each, Cache)), None)
    if cache is None or not cache.has_previous_state(slot):
        return forward(hidden_states, *args, **kwargs)
    return torch.cat([forward(token, *args, **kwargs) for token in hidden_states.split(1, 1)], 1)


def _limited(scan: Callable[..., Any], mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """`steps` are [batch, tokens, heads], before their bias and softplus."""
    inputs, b, c, steps, *others = args
    if steps.shape[1] == 1 and (limit := getattr(mixer, "limit_before_softplus", None)):
        steps = steps.clamp(*((each - mixer.dt_bias).to(steps.dtype) for each in limit))
    return scan(mixer, inputs, b, c, steps, *others, **kwargs)


def _before_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value)) if value > 0 else -math.inf
