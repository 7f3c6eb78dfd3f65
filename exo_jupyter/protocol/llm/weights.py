"""How a model's weights are named between a client and the ranks."""

from typing import Literal, get_args

# The matrices that have the same meaning in every family. Each is [rows, hidden]: a row is the direction of
# the residual stream that one token, one dimension of a head, or one neuron reads or writes.
MatrixRole = Literal["embedding", "query", "key", "value", "output", "mlp_output", "unembedding"]
MATRIX_ROLES: tuple[MatrixRole, ...] = get_args(MatrixRole)
