import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.weight_map import divide


@pytest.mark.parametrize("tied", [True, False])
def test_a_table_that_the_last_rank_only_holds_is_not_counted_as_read(tmp_path, tied):
    rows = {"model.embed_tokens": 10, "model.embed_tokens_per_layer": 900, "model.layers.0.mlp.up_proj": 3}
    rows |= {} if tied else {"lm_head": 10}
    tensors = {f"{name}.weight": np.zeros((count, 25), np.float32) for name, count in rows.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "toy"}))
    head = divide(Checkpoint(tmp_path), 1, 1.0).head
    assert (head.nbytes, head.read_bytes) == (91_000, 1000)
