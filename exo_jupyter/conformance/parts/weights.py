"""What SupportsWeights promises."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from exo_jupyter.conformance.driver import Pipeline, Twin, load, or_skip
from exo_jupyter.conformance.models import TOKENS, stored_matrix
from exo_jupyter.conformance.parts.part import Part, needs, only_full
from exo_jupyter.conformance.variations import write_varied
from exo_jupyter.protocol.llm.weights import MATRIX_ROLES, MATRIX_SITES, MatrixRole

# The embedding belongs to the first layer, and the unembedding to the last.
MATRICES: list[tuple[MatrixRole, int]] = [
    ("embedding", 0),
    *((role, layer) for layer in (0, 2, 3) for role in MATRIX_SITES),
    ("unembedding", 3),
]


@needs("weights")
class Weights(Part):
    @only_full
    @pytest.mark.parametrize(("role", "layer"), MATRICES)
    def test_a_matrix_is_the_checkpoints_with_nothing_folded_in(
        self, shards: Pipeline, role: MatrixRole, layer: int
    ) -> None:
        engine, expected = shards.owner(layer), stored_matrix(shards.folder, role, layer)
        axis, size, indices = engine.matrix_slice(role, layer)
        assert (axis, size, list(indices)) == (0, len(expected), list(range(len(expected))))
        assert_array_equal(engine.matrix(role, layer), expected, strict=True)
        for rows in (slice(0, 1), slice(5, 23), slice(size - 3, size)):
            assert_array_equal(engine.matrix(role, layer, rows), expected[rows], strict=True)

    @only_full
    def test_a_matrix_is_a_copy(self, twin: Twin) -> None:
        for role, layer in MATRICES:
            if (values := twin.model.owner(layer).matrix(role, layer)).flags.writeable:
                values[:] = np.nan
        twin.extend(TOKENS[:9])

    def test_narrow_weights_are_widened_and_a_tied_head_is_the_embedding(self, tmp_path: Path) -> None:
        given, widened = write_varied(tmp_path, ["a tied head", "bfloat16 weights"])
        model = or_skip(load, self.engine, given, dtype="auto")
        for role in MATRIX_ROLES:
            layer = 0 if role == "embedding" else 3
            expected = stored_matrix(widened, "embedding" if role == "unembedding" else role, layer)
            assert_array_equal(model.owner(layer).matrix(role, layer), expected, strict=True)
