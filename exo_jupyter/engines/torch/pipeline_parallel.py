"""Runs a range of a model's layers through the model's own, unchanged `forward`.

Layers before the range become stand-ins that return what the previous shard sent, and the pass is abandoned
as the range's last layer returns. So what the model's loop does between two layers counts once, on the rank
of the later one. What it does before that is thrown away, and costs nothing where the weights are `Absent`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from exo_jupyter.engines.intercept import wrap
from exo_jupyter.engines.torch.absent_weights import is_skipping
from exo_jupyter.engines.torch.boundary import map_tensors
from exo_jupyter.engines.torch.dataflow import Dataflow
from exo_jupyter.engines.torch.loading.skeleton import Model, decoder_layers

Keeper = Callable[[int, Any], None]  # is shown the result that a pass has at each depth
Arguments = Mapping[str, Any]  # for the model's `forward`, from the cache store


class _Stop(Exception):
    """Leaves the model's loop with a layer's result."""


class _Pass(NamedTuple):
    start: int = 0  # the first layer that runs
    incoming: Any = None  # what the one before it returned
    decoy: Any = None  # a copy of that, for the loop to alter between the earlier layers
    depth: int | None = None  # the pass is abandoned after this many of the model's layers
    keep: Keeper | None = None
    rows: Sequence[int] | None = None  # that go through the unembedding; None for all
    tokens: int = 0


class PipelineStage:
    """Makes a whole model run any range of its layers between legal cuts. Other calls are left as they are.

    Results are in autograd's graph, unless the caller has turned that off.
    """

    def __init__(self, model: Model, flow: Dataflow) -> None:
        self._model, self._pass = model, _Pass()
        for depth, layer in enumerate(decoder_layers(model) if flow.in_order else (), 1):
            wrap(layer, partial(self._call_layer, depth))
        if (unembedding := model.get_output_embeddings()) is not None:
            unembedding.register_forward_pre_hook(self._take_rows)

    def run(
        self, tokens: torch.Tensor, cache: Arguments, layers: range, received: Any, keep: Keeper | None = None
    ) -> Any:
        """The result of the last of `layers`, from that of the one before them. `tokens` is [batch, tokens].

        Only the model's last layer may yield nothing of use, if its code never calls it, or calls it again.
        """
        return self._call(tokens, cache, _Pass(layers.start, received, None, layers.stop, keep, rows=[0]))

    def logits(
        self,
        tokens: torch.Tensor,
        cache: Arguments,
        start: int,
        received: Any,
        rows: Sequence[int],
        keep: Keeper | None = None,
    ) -> torch.Tensor:
        """Float32 logits [batch, rows, vocab], through the layers from `start` on, which may be none."""
        wanted = None if len(rows) == tokens.shape[1] else list(rows)
        logits = self._call(tokens, cache, _Pass(start, received, None, None, keep, wanted)).logits
        # Some heads use the unembedding's matrix without calling it.
        return (logits if logits.shape[1] == len(rows) else logits[:, wanted]).float()

    def _call(self, tokens: torch.Tensor, cache: Arguments, this_pass: _Pass) -> Any:
        decoy = map_tensors(lambda _, each: each.clone(), this_pass.incoming) if this_pass.start > 1 else None
        outer, self._pass = self._pass, this_pass._replace(decoy=decoy, tokens=tokens.shape[1])
        skipped = is_skipping.set(this_pass.start > 0)
        try:
            return self._model(input_ids=tokens, **cache)
        except _Stop as stopped:
            return stopped.args[0]
        finally:
            self._pass = outer
            is_skipping.reset(skipped)

    def _call_layer(self, depth: int, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        this_pass = self._pass
        if depth < this_pass.start:
            return this_pass.decoy
        if depth == this_pass.start:
            result = this_pass.incoming
            is_skipping.set(False)
        else:
            result = original(*args, **kwargs)
        if this_pass.keep:
            this_pass.keep(depth, result)
        if this_pass.depth == depth:
            raise _Stop(result)
        return result

    def _take_rows(self, _: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """The rest of a head is cheap, and may go by the shape of the tokens, as GPT-2's does."""
        rows = self._pass.rows
        if rows is None or not args or args[0].ndim != 3 or args[0].shape[1] != self._pass.tokens:
            return None
        return args[0][:, rows], *args[1:]


def weights_of(flow: Dataflow, layers: range) -> set[str]:
    """The names of the parameters that a range of layers needs."""
    stages = flow.layers[layers.start : layers.stop]
    if layers.stop == len(flow.layers):
        stages.append(flow.head)
    # A layer is held whole: a short trace need not touch all of it (an indexer, an expert).
    owned = {name for name, layer in flow.owners.items() if layer in layers and flow.results[layer]}
    return owned.union(flow.loop, *(stage.weights for stage in stages))
