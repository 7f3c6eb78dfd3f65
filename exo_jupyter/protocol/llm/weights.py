"""How a client reads a model's weights. It asks for one part at a time, so none piles up on the way."""

from typing import Literal, get_args

from exo_jupyter.protocol.arrays import Tensor
from exo_jupyter.protocol.errors import RequestError
from exo_jupyter.protocol.model_spec import Site
from exo_jupyter.protocol.wire import Message

# The matrices that have the same meaning in every family. Each is [rows, hidden]: a row is the direction of
# the residual stream that one token, one dimension of a head, or one neuron reads or writes.
MatrixRole = Literal["embedding", "query", "key", "value", "output", "mlp_output", "unembedding"]
MATRIX_ROLES: tuple[MatrixRole, ...] = get_args(MatrixRole)
# The site that each of a layer's matrices makes, or reads.
MATRIX_SITES: dict[MatrixRole, Site] = {
    "query": "queries",
    "key": "keys",
    "value": "values",
    "output": "heads",
    "mlp_output": "neurons",
}


class ReadMatrix(Message, frozen=True):
    """Asks for the rows of a matrix from `start` on, as many as make one part."""

    role: MatrixRole
    layer: int
    start: int
    adapter: str | None = None  # whose update is added: an AdapterChoice, which rank 0 resolves


class ReadTensor(Message, frozen=True):
    """The same for a tensor of the checkpoint, whose rows lie along its last axis."""

    name: str
    start: int


class ListTensors(Message, frozen=True):
    pass


class WeightRows(Message, frozen=True):
    shape: tuple[int, ...]  # of the whole
    values: Tensor  # [rows, the last axis]


class TensorList(Message, frozen=True):
    names: tuple[str, ...]


WeightWork = ReadMatrix | ReadTensor | ListTensors
WeightEnding = WeightRows | TensorList


def no_matrix(role: MatrixRole, layer: int, reason: str) -> RequestError:
    """The refusal of a matrix. `reason` is a clause."""
    owner = "This model" if role.endswith("embedding") else f"Layer {layer}"
    return RequestError(
        f"{owner} has no {role} matrix to read: {reason}. Look up its tensors in model.weights.names, "
        "and read one with model.weights[name]."
    )
