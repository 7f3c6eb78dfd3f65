"""Computes matrix products on a CPU, where MLX lacks some and has only reference code for others.

Loading a faster BLAS under MLX would serve float32 alone, and no wheel exports the names that MLX links to.
So on Linux, modules with large matrices of any type leave MLX for NumPy's OpenBLAS, for each product.
"""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import iadd
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear

from exo_jupyter.engines.intercept import Model, has_method_of, override
from exo_jupyter.engines.mlx.loading.dtypes import is_float
from exo_jupyter.engines.mlx.tape import on_host
from exo_jupyter.protocol.arrays import Floats

_SMALLEST = 1 << 16  # weights in a matrix; below this, leaving MLX costs more than it saves
_BLOCK = 1 << 20  # weights that are widened at a time
_FEWEST_ROWS = 3  # that pay for dequantising a matrix
_MOST_TRANSPOSED = 32  # rows for which OpenBLAS is up to twice as fast with the weights on the left


def use_blas(model: Model, held: Collection[str]) -> None:
    """Send large products to OpenBLAS. They run at once, so it touches only the `held` weights, as read."""
    if not _lacks_blas():
        return
    for name, module in model.named_modules():
        if f"{name}.weight" not in held or module.get("global_scale") is not None:
            continue
        for kinds, method, product in _PRODUCTS:
            if has_method_of(module, kinds, method) and _Matrix.of(module).size >= _SMALLEST:
                override(module, method, _unless_compiling(product, getattr(type(module), method)))
        if type(module).__call__ is _widened_experts and _Matrix.of(module).size >= _SMALLEST:
            override(module, "__call__", _unless_compiling(_experts, _widened_experts))


def matmul(x: mx.array, weights: mx.array) -> mx.array:
    """`x @ weights`, for a float32 matrix that is in no module. It is not for compiled code."""
    if x.size * weights.shape[1] < _SMALLEST or not _lacks_blas():
        return mx.matmul(x, weights)
    held = _viewed(weights)

    def times(matrix: Floats, rows: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return rows @ matrix

    return on_host(x, partial(_by_rows, partial(times, held)), partial(_by_rows, partial(times, held.T)))


def _lacks_blas() -> bool:
    return sys.platform == "linux" and bool(mx.default_device() == mx.cpu)


def _unless_compiling(product: Callable[..., mx.array], original: Any) -> Callable[..., mx.array]:
    def call(module: nn.Module, x: mx.array, *args: Any, **kwargs: Any) -> mx.array:
        try:
            mx.eval(x)
        except ValueError:  # inside `mx.compile`, an array has no values
            return original(module, x, *args, **kwargs)
        return product(module, x, *args, **kwargs)

    return call


@dataclass(frozen=True)
class _Matrix:
    arrays: list[mx.array]  # [outputs, ...]: the weights, then any scales and offsets of their groups
    packing: dict[str, Any]  # empty unless they are quantised

    @classmethod
    def of(cls, module: nn.Module) -> "_Matrix":
        """A module of experts has one more axis in front."""
        arrays = [module[name] for name in ("weight", "scales", "biases") if module.get(name) is not None]
        names = ("group_size", "bits", "mode") if "scales" in module else ()
        return cls(arrays, {name: getattr(module, name) for name in names})

    def __getitem__(self, part: int | slice) -> "_Matrix":
        return _Matrix([array[part] for array in self.arrays], self.packing)

    @property
    def outputs(self) -> int:
        return int(self.arrays[0].shape[-2])

    @property
    def size(self) -> int:
        return int(self.outputs * self.arrays[0].shape[-1] * (32 / self.packing.get("bits", 32)))

    def result_type(self, x: mx.array) -> mx.Dtype:
        return mx.result_type(x, *(each for each in self.arrays if is_float(each.dtype)))

    def times(self, rows: Floats) -> Floats:
        """[rows, inputs] to [rows, outputs]."""
        if self.packing and len(rows) < _FEWEST_ROWS:
            return _viewed(mx.quantized_matmul(mx.array(rows), *self.wide(), **self.packing))
        result = np.empty((len(rows), self.outputs), np.float32)
        for part in self._blocks():
            weights = self[part].floats()
            with np.errstate(all="ignore"):  # an overflow is as silent as in MLX
                if len(rows) <= _MOST_TRANSPOSED:
                    result[:, part] = np.matmul(_viewed(weights), rows.T).T
                else:
                    np.matmul(rows, _viewed(weights).T, out=result[:, part])
        return result

    def backward(self, gradient: Floats) -> Floats:
        """[rows, outputs] to [rows, inputs]."""
        with np.errstate(all="ignore"):
            return reduce(iadd, (gradient[:, part] @ _viewed(self[part].floats()) for part in self._blocks()))

    def floats(self) -> mx.array:
        wide = self.wide()
        return mx.dequantize(*wide, dtype=mx.float32, **self.packing) if self.packing else wide[0]

    def wide(self) -> list[mx.array]:
        return [array.astype(mx.float32) if is_float(array.dtype) else array for array in self.arrays]

    def _blocks(self) -> Iterator[slice]:
        step = max(1, _BLOCK * self.outputs // self.size)
        return (slice(first, first + step) for first in range(0, self.outputs, step))


def _viewed(array: mx.array) -> Floats:
    wide = array.astype(mx.float32)
    mx.eval(wide)  # inside NumPy's buffer protocol, a failure could not be raised
    return np.asarray(wide)


def _by_rows(product: Callable[[Floats], Floats], x: mx.array) -> mx.array:
    y = product(_viewed(x).reshape(-1, x.shape[-1]))
    return mx.array(y).reshape(*x.shape[:-1], y.shape[-1])


def _linear(module: nn.Module, x: mx.array) -> mx.array:
    matrix = _Matrix.of(module)
    y = on_host(x, partial(_by_rows, matrix.times), partial(_by_rows, matrix.backward))
    return (y + module["bias"] if "bias" in module else y).astype(matrix.result_type(x))


def _experts(module: nn.Module, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
    """`x` is [..., rows, inputs], and its leading axes broadcast against `indices`."""
    experts = _Matrix.of(module)
    mx.eval(indices)
    shape = (*np.broadcast_shapes(x.shape[:-2], indices.shape), x.shape[-2])
    chosen = np.broadcast_to(np.asarray(indices)[..., None], shape)

    def by_expert(product: Callable[[_Matrix, Floats], Floats], width: int, given: mx.array) -> mx.array:
        rows, result = _viewed(given), np.empty((*shape, width), np.float32)
        for expert in np.unique(chosen):
            its = chosen == expert
            result[its] = product(experts[int(expert)], rows[its])
        return mx.array(result)

    y = on_host(
        mx.broadcast_to(x.astype(mx.float32), (*shape, x.shape[-1])),
        partial(by_expert, _Matrix.times, experts.outputs),
        partial(by_expert, _Matrix.backward, x.shape[-1]),
    )
    if "bias" in module:
        y = y + mx.expand_dims(module["bias"][indices], -2)
    return y.astype(experts.result_type(x))


def widen_on_cpu(model: Model) -> None:
    """Make 16-bit experts widen their weights for each use, as MLX's `gather_mm` takes only float32 here."""
    if mx.default_device() == mx.cpu:
        for module in model.modules():
            if type(module) is SwitchLinear and module.weight.dtype != mx.float32:
                override(module, "__call__", _widened_experts)


def _widened_experts(experts: Any, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
    weight, chosen = experts.weight, indices  # [experts, out, in]
    if indices.size < len(weight):  # a decode step widens only the few that it uses
        weight, chosen = weight[indices.flatten()], mx.arange(indices.size).reshape(indices.shape)
    wide = weight.astype(mx.float32).swapaxes(-1, -2)
    y = mx.gather_mm(x.astype(mx.float32), wide, rhs_indices=chosen, sorted_indices=sorted_indices)
    y = y.astype(mx.result_type(x, weight))
    return y + mx.expand_dims(experts.bias[indices], -2) if "bias" in experts else y


_PRODUCTS: list[tuple[tuple[type, ...], str, Callable[..., mx.array]]] = [
    ((nn.Linear, nn.QuantizedLinear), "__call__", _linear),
    ((nn.Embedding, nn.QuantizedEmbedding), "as_linear", _linear),
    ((SwitchLinear, QuantizedSwitchLinear), "__call__", _experts),
]
