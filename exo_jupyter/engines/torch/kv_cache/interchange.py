"""The names and layouts under which a slot's tensors are read, written and saved.

A name that another engine uses means the same here. Whatever is not known to have the same layout gets a name
of its own, so that a cache from one engine is either right on another or refused.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from exo_jupyter.engines.cache_contents import LATENT_NAMES, PLAIN_NAMES
from exo_jupyter.engines.torch.kv_cache.layout import CacheLayout, halved

State = dict[tuple[Any, ...], Tensor]  # as `Slot.recurrent`
_CONVOLUTION, _RECURRENCE = ("conv_states", 0), ("recurrent_states", 0)


class _SavedState(NamedTuple):
    """How cache files hold a family's recurrent state, which is as mlx-lm does.

    A convolution's past inputs are [1, kernel - 1, channels] there, and [1, channels, kernel] in
    transformers, which never reads the oldest.
    """

    by_value: bool = False  # the recurrence is [1, heads, values, keys], which transformers has transposed
    in_three: bool = False  # the queries, the keys and the values each have a convolution


# No shape tells these apart. tests/engines/torch/test_restoring.py shows each to be right.
_SAVED_STATES = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba", "lfm2", "lfm2_moe"), _SavedState()),
    **dict.fromkeys(("mamba2", "granitemoehybrid", "nemotron_h"), _SavedState()),
    **dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), _SavedState(by_value=True)),
    **dict.fromkeys(("bailing_hybrid", "kimi_linear", "olmo_hybrid"), _SavedState(True, in_three=True)),
}


class Interchange:
    """Names one slot's tensors. Rows are [kv_heads, rows, width], keys first."""

    def __init__(self, layout: CacheLayout, index: int) -> None:
        slot = self._slot = layout.slots[index]
        siblings = layout.of_layer(slot.layer)
        self._prefix = f"part{list(siblings).index(index)}"
        is_usual = slot.recurrent.keys() in ({_CONVOLUTION}, {_CONVOLUTION, _RECURRENCE})
        self._saved = _SAVED_STATES.get(layout.model_type) if is_usual else None
        keys, values = LATENT_NAMES if slot.is_latent else PLAIN_NAMES
        if index != layout.main_slot(slot.layer):
            keys, values = (f"{self._prefix}_{name}" for name in PLAIN_NAMES)
        self._row_names = (keys, f"torch_{values}" if slot.rotary == "unknown" else values)

    def named(self, rows: list[Tensor], state: State) -> dict[str, Tensor]:
        if self._slot.rotary == "halved":
            rows = [rows[0], rows[1][..., halved(rows[1].shape[-1]).argsort()]]
        found = dict(zip(self._row_names, rows, strict=False))
        if self._saved is None:
            return found | {f"{self._prefix}_{kind}{number}": each for (kind, number), each in state.items()}
        parts = [state[_CONVOLUTION][..., 1:].mT]
        if self._saved.in_three:
            _, heads, _, width = state[_RECURRENCE].shape
            keys = (parts[0].shape[-1] - heads * width) // 2  # they may have fewer heads than the values
            parts = list(parts[0].split([keys, keys, heads * width], -1))
        if _RECURRENCE in state:
            parts.append(state[_RECURRENCE].mT if self._saved.by_value else state[_RECURRENCE])
        return found | {f"{self._prefix}_state{number}": each for number, each in enumerate(parts)}

    def rows(self, named: Mapping[str, Tensor]) -> list[Tensor]:
        keys, values = (named[name] for name in self._row_names)
        return [keys, values[..., halved(values.shape[-1])] if self._slot.rotary == "halved" else values]

    def state(self, named: Mapping[str, Tensor]) -> State:
        if self._saved is None:
            return {path: named[f"{self._prefix}_{path[0]}{path[1]}"] for path in self._slot.recurrent}
        count = 3 if self._saved.in_three else 1
        inputs = torch.cat([named[f"{self._prefix}_state{number}"] for number in range(count)], -1)
        state: State = {_CONVOLUTION: torch.nn.functional.pad(inputs.mT, (1, 0))}
        if _RECURRENCE in self._slot.recurrent:
            recurrence = named[f"{self._prefix}_state{count}"]
            state[_RECURRENCE] = recurrence.mT if self._saved.by_value else recurrence
        return state
