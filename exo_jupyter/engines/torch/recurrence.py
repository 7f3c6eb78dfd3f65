"""The state-space mixers of Mamba and its relatives, whose code is not written for chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache

from exo_jupyter.engines.torch.loading.skeleton import Model


def step_mixers(model: Model) -> None:
    """Give each mixer one token at a time, once it has a state. Some begin anew if they are given more.

    The rest of a layer still runs on the whole chunk.
    """
    for mixer in _mixers(model):
        mixer.forward = partial(_stepped, mixer.forward, mixer.layer_idx)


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
