"""Passes a gradient back through a shard with autograd, one block of layers at a time.

No weight requires a gradient, so autograd keeps only what the gradients by activations need.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from exo_jupyter.engines.backpropagation import Crossing, GradientVisitor, LayerBlocks, no_gradients
from exo_jupyter.engines.base import GradientProbe, Pullback, Shard
from exo_jupyter.engines.cuts import PASSES, LeafPath
from exo_jupyter.engines.gradient_limit import LayerCost, Room
from exo_jupyter.engines.torch.boundary import leaves, map_tensors
from exo_jupyter.engines.torch.dataflow import ties_of
from exo_jupyter.engines.torch.gradients.severed import SeveredValues
from exo_jupyter.engines.torch.gradients.tape import Tape
from exo_jupyter.engines.torch.loading.skeleton import decoder_layers
from exo_jupyter.engines.torch.pipeline_parallel import Keeper
from exo_jupyter.engines.torch.scratch_passes import ScratchPasses
from exo_jupyter.protocol.arrays import Boundary, Floats
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import CacheCost, LayerFacts

Run = Callable[[Tape, Any], list[torch.Tensor]]  # from what a block receives to its differentiable results
_OUTPUTS_AT_ONCE = 1024
_ONE = np.ones((), np.float32)


class Backpropagator:
    """Does the work of `SupportsGradients`."""

    def __init__(
        self,
        passes: ScratchPasses,
        shard: Shard,
        facts: Mapping[int, LayerFacts],
        caches: Sequence[Sequence[CacheCost]],
    ) -> None:
        own_code = not type(passes.model).__module__.startswith("transformers.")
        self._passes, self._facts, self._caches = passes, facts, caches
        self._blocks = LayerBlocks(shard, ties_of(passes.flow), self._crossing, own_code=own_code)
        self._cost_of, self._is_tried = cache(self._layer_cost), False

    def check(self, tokens: int, *, routed: bool) -> None:
        self._blocks.check(tokens, self._cost_of, _room(self._passes.device), routed=routed)
        if not self._is_tried:
            self._try_out()
            self._is_tried = True

    def keeper(self, sequence: int, tokens: Sequence[int]) -> Keeper:
        """For the next chunk of a sequence."""
        return self._blocks.keeper(sequence, tokens, None, self._pack)

    def free(self, sequence: int) -> None:
        self._blocks.free(sequence)

    def backward(
        self, sequence: int, layer: int, probe: GradientProbe, gradients: Sequence[Floats]
    ) -> Pullback:
        block, tokens = self._blocks.block_of(layer), self._blocks.kept[sequence].tokens
        run = partial(self._run_block, block, tokens, probe)
        return self._pull_back(block.start, self._input(sequence, block.start), run, gradients)

    def backward_head(self, sequence: int, rows: Sequence[int], probe: GradientProbe) -> Pullback:
        depth, tokens = self._blocks.edges[-1], self._blocks.kept[sequence].tokens
        run = partial(self._run_head, tokens, rows, probe)
        return self._pull_back(depth, self._input(sequence, depth), run, ())

    def _run_block(
        self, block: range, tokens: Sequence[int], probe: GradientProbe, tape: Tape, received: Any
    ) -> list[torch.Tensor]:
        visitor = GradientVisitor(probe, block, len(tokens), tape.detour)
        return list(
            self._differentiable(block.stop, self._passes.run(block, tokens, received, visitor)).values()
        )

    def _run_head(
        self, tokens: Sequence[int], rows: Sequence[int], probe: GradientProbe, tape: Tape, received: Any
    ) -> list[torch.Tensor]:
        with _ShortSums():
            logits = self._passes.logits(tokens, received, rows)
        visitor = GradientVisitor(probe, range(0), 0, tape.detour)
        return [visitor.visit("logits", self._blocks.edges[-1] - 1, logits)]

    def _pull_back(self, start: int, received: Any, run: Run, gradients: Sequence[Floats]) -> Pullback:
        tape = Tape(self._passes.device)
        with torch.enable_grad():
            inputs = [each.requires_grad_() for each in self._differentiable(start, received).values()]
            # Copies, since autograd lets nobody change its inputs in place.
            results = run(tape, map_tensors(lambda _, each: each.clone(), received))
            return Pullback(start, tape.pull_back(inputs, results, gradients))

    def _try_out(self) -> None:
        """Differentiate each block for a few tokens, and refuse a model whose code resists."""
        edges = self._blocks.edges
        blocks = [range(*ends) for ends in pairwise(edges)]
        if edges[-1] == len(self._passes.flow.layers):
            blocks.append(range(edges[-1], edges[-1]))
        for block in blocks:
            received = self._passes.sample_input(block.start, 0)
            try:
                self._pull_back(block.start, received, partial(self._run_trial, block), [_ONE])
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise RequestError(
                    "This model has no gradients on this device: PyTorch cannot differentiate "
                    f"{_title(block)}. {error}"
                ) from None

    def _run_trial(self, block: range, tape: Tape, received: Any) -> list[torch.Tensor]:
        """An empty block stands for the head. The first is followed from the embedding."""
        tokens, embedding = [0] * PASSES[0], self._passes.model.get_input_embeddings()
        hook = embedding.register_forward_hook(lambda _, __, x: x if block.start else tape.followed(x))
        with hook, SeveredValues() as severed:
            if block:
                result = self._passes.run(block, tokens, received)
                results = list(self._differentiable(block.stop, result).values())
            else:
                results = [self._passes.logits(tokens, received, [0])]
        if severed.reach(results):
            raise no_gradients(f"the code of {_title(block)} hides some of its values from autograd")
        return [sum(each.float().sum() for each in results)]

    def _pack(self, depth: int, result: Any) -> Boundary:
        """A copy, since the next layer may change its input in place."""
        return self._passes.flow.format_at(depth).pack(map_tensors(lambda _, each: each.clone(), result))[0]

    def _input(self, sequence: int, start: int) -> Any:
        if start == 0:
            return None
        whole, tokens = self._blocks.input_of(sequence, start), len(self._blocks.kept[sequence].tokens)
        return self._passes.flow.format_at(start).unpack([whole], tokens, self._passes.device)

    def _sent(self, depth: int, result: Any) -> dict[LeafPath, torch.Tensor]:
        """The tensors of the result at this depth that later layers read."""
        places = self._passes.flow.sent(depth - 1) if depth else ()
        return {at: each for at, each in leaves(result) if at in places and each is not None}

    def _differentiable(self, depth: int, result: Any) -> dict[LeafPath, torch.Tensor]:
        return {at: each for at, each in self._sent(depth, result).items() if each.is_floating_point()}

    def _crossing(self, cut: int) -> Crossing:
        results = self._passes.flow.results[cut - 1]
        prefill, decode = ([tuple(x.shape) for x in self._sent(cut, each).values()] for each in results)
        return Crossing(PASSES[0], prefill, decode)

    def _layer_cost(self, layer: int, routed: bool) -> LayerCost:
        """Families store matrices either way round, so the longer side counts as the outputs."""
        parts = (
            x for x in decoder_layers(self._passes.model)[layer].modules() if not isinstance(x, nn.Embedding)
        )
        shapes = [each.shape for part in parts for each in part.parameters(recurse=False) if each.ndim > 1]
        matrices = [(*shape[:-2], *sorted(shape[-2:], reverse=True)) for shape in shapes]
        return LayerCost.of(
            matrices, sum(each.fixed for each in self._caches[layer]), self._facts[layer], routed
        )


class _ShortSums(TorchFunctionMode):  # type: ignore[misc]
    """Splits a float32 product by its outputs, so that its backward pass adds a few of them at a time.

    One running sum over a vocabulary swallows the unlikely tokens, and is off by 0.1%.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is not nn.functional.linear or kwargs or args[0].dtype != torch.float32:
            return function(*args, **(kwargs or {}))
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        product = torch.cat([function(x, part) for part in weight.split(_OUTPUTS_AT_ONCE)], -1)
        return product if bias is None else product + bias


def _title(block: range) -> str:
    return f"layer {block.start}" if block else "its head"


def _room(device: torch.device) -> Room:
    """A Mac's GPU has no memory of its own. What PyTorch keeps on CUDA for reuse counts as free."""
    if device.type != "cuda":
        return Room(psutil.virtual_memory().available, is_cpu=device.type == "cpu")
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Room(torch.cuda.mem_get_info(device)[0] + spare, is_cpu=False)
