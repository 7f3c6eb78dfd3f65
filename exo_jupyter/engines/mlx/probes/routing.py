"""Catches a mixture of experts as it weighs their outputs, and weighs them anew."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.switch_layers import QuantizedSwitchLinear, SwitchLinear
from numpy.typing import NDArray

from exo_jupyter.engines.intercept import calls_intercepted
from exo_jupyter.engines.mlx.boundary import to_host
from exo_jupyter.engines.mlx.probes.operators import operators_intercepted


def count_experts(module: Any) -> int:
    """How many experts a module runs by their indices; 0 for any other module."""
    stacks = (part for part in module.values() if isinstance(part, SwitchLinear | QuantizedSwitchLinear))
    return next((len(stack.weight) for stack in stacks), 0)


@dataclass(frozen=True)
class Routing:
    """One call of a layer's experts, and the weights that their outputs are about to be multiplied by."""

    experts: int
    run: Callable[[mx.array, mx.array], mx.array]  # from `inputs` and `chosen` to `outputs`
    inputs: mx.array  # [tokens, width]
    chosen: mx.array  # [tokens, slots]
    outputs: mx.array  # [..., tokens, slots, width]
    weights: mx.array  # [tokens, slots]

    def router(self) -> mx.array:
        """The weight of every expert: [tokens, experts]."""
        none = mx.zeros((len(self.chosen), self.experts), self.weights.dtype)
        return mx.put_along_axis(none, self.chosen, self.weights, axis=1)

    def weighted(self, router: mx.array, wanted: NDArray[np.bool_]) -> mx.array:
        """The outputs times the weights in `router`, whose sum over the slots is the mixture.

        The `wanted` experts, [tokens, experts], run if they were not chosen, and are added to the first slot.
        """
        weights = mx.take_along_axis(router, self.chosen, axis=1)
        terms = self.outputs.reshape(*self.chosen.shape, -1) * weights[..., None]
        others = wanted.copy()
        np.put_along_axis(others, to_host(self.chosen), values=False, axis=1)
        if not others.any():
            return terms
        tokens, experts = (mx.array(each.astype(np.int32)) for each in others.nonzero())
        outputs = self.run(self.inputs[tokens], experts[:, None])[:, 0].astype(mx.float32)
        first = terms[:, 0].astype(mx.float32).at[tokens].add(outputs * router[tokens, experts][:, None])
        return mx.concatenate([first[:, None].astype(terms.dtype), terms[:, 1:]], axis=1)


@contextmanager
def routing_intercepted(
    layer: Any, experts: Any, reweigh: Callable[[Routing], mx.array | None]
) -> Iterator[None]:
    """Report each weighing of the outputs of `experts`. `reweigh` may answer with `Routing.weighted`."""
    calls: list[tuple[mx.array, Callable[[mx.array], Routing]]] = []  # by their outputs, until weighed

    def on_experts(original: Any, this: Any, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(this, *args, **kwargs)
        if kwargs or len(args) != 2:
            return outputs
        x, chosen = args
        run, slots = partial(original, this), mx.stop_gradient(chosen).reshape(-1, chosen.shape[-1])
        inputs = x.reshape(-1, x.shape[-1])
        calls.append((outputs, partial(Routing, count_experts(this), run, inputs, slots, outputs)))
        return outputs

    def on_product(product: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or not (calls and len(args) == 2 and any(arg is calls[-1][0] for arg in args)):
            return product(*args, **kwargs)
        outputs, routing = calls.pop()
        result, weights = product(*args), args[1] if args[0] is outputs else args[0]
        if getattr(weights, "shape", None) not in (outputs.shape[:-1], (*outputs.shape[:-1], 1)):
            return result
        weighted = reweigh(routing(weights.reshape(-1, outputs.shape[-2])))
        if weighted is None:
            return result
        pair = weighted.reshape(outputs.shape), mx.ones_like(weights)
        return product(*(pair if args[0] is outputs else pair[::-1])).astype(result.dtype)

    with calls_intercepted([experts], on_experts), operators_intercepted(["__mul__"], on_product, layer):
        yield
