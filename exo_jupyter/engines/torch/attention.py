"""Stands between a model and its attention function.

A family's eager function is the truth, since its other ones may drop a setting such as a soft cap. PyTorch's
fused attention takes its place only where a trial shows that the two compute the same.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from exo_jupyter.protocol.llm.held_rows import Positions

_SCORE_OFFSETS = (0.0, 300.0, -300.0)  # a softmax ignores these, and a cap or a sink does not


class Opaque:
    """Takes the place of a value that the model's code may pass on, but on which any operation raises."""

    def _refuse(self, *_: object) -> bool:
        raise TypeError("The model's code has looked at a value that differs among the sequences of a batch.")

    __bool__ = __eq__ = _refuse
    __hash__ = object.__hash__


@dataclass
class AttentionCall:
    """One sequence's call of a family's attention function."""

    function: Callable[..., tuple[Tensor, Tensor]]
    module: nn.Module
    query: Tensor  # [1, heads, tokens, dim]
    key: Tensor  # [1, kv_heads, rows, dim]
    value: Tensor
    mask: Tensor | None  # added to the scores: [1, 1 or heads, tokens, rows]
    options: Mapping[str, Any]
    columns: Positions | int = 0  # each key's position, or the first of consecutive ones

    @property
    def positions(self) -> Positions:
        """Of the keys, ascending. A reread of several tokens has each one's stored key, then its new one."""
        return np.arange(self.key.shape[-2]) + self.columns if isinstance(self.columns, int) else self.columns

    def eager(self) -> tuple[Tensor, Tensor]:
        """The output [1, tokens, heads, dim] and the weights, by the family's own code."""
        return self.function(self.module, self.query, self.key, self.value, self.mask, **self.options)

    def run(self) -> Tensor:
        """The output, by the fastest way that is right."""
        return self._fused() if self._can_fuse() else self.eager()[0]

    def _fused(self) -> Tensor:
        query, scale = self.query, self.options.get("scaling")
        mask = None if self.mask is None else self.mask.to(query.dtype)
        batch, heads, tokens, width = query.shape
        if tokens == 1 and (mask is None or mask.shape[1] == 1):
            # The heads that share keys run as that many queries of one head, which reads each row once.
            grouped = query.reshape(batch, self.key.shape[1], -1, width)
            output = scaled_dot_product_attention(grouped, self.key, self.value, mask, scale=scale)
            return output.reshape(batch, 1, heads, -1)
        output = scaled_dot_product_attention(query, self.key, self.value, mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2).contiguous()

    def _can_fuse(self) -> bool:
        query, key, mask = self.query, self.key, self.mask
        if not (query.ndim == key.ndim == 4 and query.dtype == key.dtype == self.value.dtype):
            return False
        if mask is not None and not (mask.is_floating_point() and mask.shape[3:] == key.shape[2:3]):
            return False
        settings = tuple((name, x if _is_scalar(x) else type(x)) for name, x in self.options.items())
        verdicts = _verdicts.setdefault(self.module, {})
        if settings not in verdicts:
            verdicts[settings] = self._is_plain()
        return verdicts[settings]

    def _is_plain(self) -> bool:
        """Whether the family's function is a softmax of scaled products, and reads no other tensor."""
        seeded = torch.Generator().manual_seed(0)
        query, key, value, mask = (
            torch.randn(len(_SCORE_OFFSETS), *shape, generator=seeded, dtype=torch.float32, device="cpu")
            for shape in (
                (self.query.shape[1], 3, self.query.shape[3]),
                (self.key.shape[1], 5, self.key.shape[3]),
                (self.value.shape[1], 5, self.value.shape[3]),
                (1, 3, 5),
            )
        )
        options = {name: x if _is_scalar(x) else Opaque() for name, x in self.options.items()}
        try:
            scale = self.options.get("scaling") or query.shape[3] ** -0.5
            query /= scale * query.shape[3] ** 0.5
            query[..., 0] = 1 / scale
            key[..., 0] = torch.tensor(_SCORE_OFFSETS)[:, None, None]
            query, key, value, mask = (each.to(self.query.device) for each in (query, key, value, mask))
            trial = replace(self, query=query, key=key, value=value, mask=mask, options=options)
            with torch.no_grad():
                eager, fused = trial.eager()[0], trial._fused()  # noqa: SLF001
            return bool(eager.shape == fused.shape and torch.allclose(eager, fused, rtol=0, atol=2e-3))
        except Exception:  # the family's own function then serves
            return False


class AttentionHook(Protocol):
    """Is shown one sequence's attention."""

    def storing(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the cache is to store for these, which are [1, kv_heads, tokens, dim]."""

    def attend(self, call: AttentionCall) -> Tensor:
        """Return the call's output."""


class Interceptor:
    """Takes the attention calls and makes the masks of one call of a model. This one changes no result."""

    def __init__(self, hook: AttentionHook | None = None, end: int | None = None) -> None:
        self.hook = hook
        self._end = end  # the position after the last key's

    def attend(self, call: AttentionCall) -> Tensor:
        if self.hook is None:
            return call.run()
        call.columns = 0 if self._end is None else self._end - call.key.shape[-2]
        return self.hook.attend(call)

    def mask(self, **arguments: Any) -> Any:
        return eager_mask(**arguments)

    @contextmanager
    def installed(self) -> Iterator[None]:
        token = _interceptor.set(self)
        try:
            yield
        finally:
            _interceptor.reset(token)


def intercepted(hook: AttentionHook) -> AbstractContextManager[None]:
    """Show `hook` the attention of any call of a model that is made within this context."""
    return Interceptor(hook).installed()


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | str)


def _attend(
    function: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    interceptor = _interceptor.get()
    assert interceptor is not None
    call = AttentionCall(function, module, query, key, value, attention_mask, options)
    return interceptor.attend(call), None


def _get_interface(self: AttentionInterface, attn_implementation: str, default: Callable[..., Any]) -> Any:
    found = _own_get_interface(self, attn_implementation, default)
    return partial(_attend, found) if found is default and _interceptor.get() else found


def _mask(**arguments: Any) -> Any:
    interceptor = _interceptor.get()
    return interceptor.mask(**arguments) if interceptor else eager_mask(**arguments)


_verdicts: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], bool]] = WeakKeyDictionary()
_interceptor: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)
# A function that is registered under a name of its own is not told the family's eager one, and the models
# that test for the name "eager" would take other paths. Without an Interceptor, these two change nothing.
_own_get_interface, AttentionInterface.get_interface = AttentionInterface.get_interface, _get_interface
AttentionMaskInterface.register("eager", _mask)
