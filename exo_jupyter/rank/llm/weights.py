"""Serves `model.weights`: rank 0 asks for one part, and the rank that owns it answers between two steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from exo_jupyter.engines.base import Engine, SupportsWeights
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.stored_tensor import stored_tensor
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.checkpoint.weight_map import ends
from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.llm.interventions import Found
from exo_jupyter.protocol.llm.weights import (
    ListTensors,
    ReadMatrix,
    ReadTensor,
    TensorList,
    WeightRows,
    WeightWork,
)
from exo_jupyter.rank.llm.capabilities import ModelCapabilities
from exo_jupyter.rank.llm.command_stream import CommandStream
from exo_jupyter.rank.runtime.futures import Request

PART_VALUES = 2**20  # 4 MB, which take some milliseconds to unpack


@dataclass(frozen=True)
class WeightHandler:
    """Rank 0's side."""

    capabilities: ModelCapabilities
    commands: CommandStream
    names: Sequence[str]  # of the checkpoint's tensors

    async def serve(self, request: Request, work: WeightWork) -> None:
        if isinstance(work, ListTensors):
            request.send(TensorList(tuple(self.names)))
            return
        if isinstance(work, ReadMatrix):
            work = replace(work, adapter=self.capabilities.adapter(work.adapter))
        _, found = await request.wait(self.commands.gather(request, work))
        if not found:
            raise RequestError("No rank holds those weights. See model.weights.names.")
        shape, rows = (each.values for each in found)
        request.send(WeightRows(tuple(shape.raw().tolist()), rows))


def matrix_part(engine: Engine, query: ReadMatrix) -> list[Found]:
    """The answer of the rank that has the layer."""
    weights, hidden = SupportsWeights.require(engine), engine.layer_facts(query.layer).hidden
    size = weights.matrix_slice(query.role, query.layer).size
    rows = _part(query.start, size, hidden)
    values = weights.matrix(query.role, query.layer, slice(rows.start, rows.stop), query.adapter or None)
    return _found((size, values.shape[1]), values)


def tensor_part(checkpoint: Checkpoint, query: ReadTensor, layers: range, is_last: bool) -> list[Found]:
    """The answer of the rank whose host was given the tensor's file. The others have none."""
    if (layer := layer_of(query.name)) is None:
        at_first, _ = ends([query.name], checkpoint.description.tied)
        is_ours = layers.start == 0 if at_first else is_last
    else:
        is_ours = layer in layers or (is_last and layer >= layers.stop)
    if not is_ours or query.name not in checkpoint.names:
        return []
    shape, read = stored_tensor(checkpoint, query.name)
    return _found(shape, read(_part(query.start, math.prod(shape[:-1]), math.prod(shape[-1:]))))


def _part(start: int, rows: int, width: int) -> range:
    return range(rows)[start:][: max(1, PART_VALUES // max(1, width))]


def _found(shape: tuple[int, ...], rows: NDArray[Any]) -> list[Found]:
    return [Found("shape", 0, Tensor.of(np.array(shape, np.int64))), Found("rows", 0, Tensor.of(rows))]
