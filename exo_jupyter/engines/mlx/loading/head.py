"""A head that is tied to the embedding or is not, whichever of the two mlx-lm has built."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from exo_jupyter.engines.checkpoint.tensor_names import EMBEDDING, HEAD
from exo_jupyter.engines.checkpoint.weight_files import layer_of
from exo_jupyter.engines.mlx.intercept import override

Weights = dict[str, mx.array]

_ADDED = "lm_head"


class TiedHead(nn.Module):  # type: ignore[misc]
    def __init__(self, model: nn.Module, bias: mx.array | None) -> None:
        super().__init__()
        owner, name = _place(model, EMBEDDING, nn.Embedding)
        self._embedding: Callable[[], Any] = lambda: owner[name]  # quantising replaces it
        if bias is not None:
            self.bias = bias

    def __call__(self, x: mx.array) -> mx.array:
        logits: mx.array = self._embedding().as_linear(x)
        return logits + self.bias if "bias" in self else logits


def has_head(model: nn.Module) -> bool:
    return _place(model, HEAD, nn.Linear)[0] is not None


def tie(model: nn.Module) -> None:
    owner, name = _place(model, HEAD, nn.Linear)
    if owner is not None:
        owner[name] = TiedHead(model, owner[name].get("bias"))


def take_head(weights: Weights) -> Weights:
    """Removes the head's tensors, and returns them under the names that `add_head` gives its own."""
    names = [name for name in weights if HEAD.search(name) and layer_of(name) is None]
    return {f"{_ADDED}.{name.rpartition('.')[2]}": weights.pop(name) for name in names}


def add_head(model: nn.Module) -> None:
    owner, name = _place(model, EMBEDDING, nn.Embedding)
    vocab, hidden = owner[name].weight.shape
    model[_ADDED] = nn.Linear(hidden, vocab, bias=False)
    model.has_added_head = True


def use_added_head(model: nn.Module) -> None:
    """The model's code asks its embedding for the logits. Call this once that is no longer replaced."""
    if getattr(model, "has_added_head", False):
        owner, name = _place(model, EMBEDDING, (nn.Embedding, nn.QuantizedEmbedding))
        override(owner[name], "as_linear", lambda _, x: model[_ADDED](x))


def _place(model: nn.Module, pattern: Any, kinds: Any) -> tuple[Any, str]:
    """The owner and the name of the first such module outside the layers, or None and nothing."""
    for path, owner in sorted(model.named_modules(), key=lambda each: len(each[0])):
        for name, child in owner.items():
            if isinstance(child, kinds) and pattern.search(f"{name}.") and layer_of(f"{path}.") is None:
                return owner, name
    return None, ""
