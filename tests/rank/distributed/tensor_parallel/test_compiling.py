"""A model's own compiled code, which cannot wait for other ranks."""

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from exo_jupyter.engines.base import TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.mlx.loading.architecture import skeleton
from exo_jupyter.engines.mlx.parallel.tensor_parallel import ModelSlice
from exo_jupyter.protocol.model_spec import Portion
from tests.engines.mlx.architectures import write_checkpoint


class CountingPeers:
    rank, size, sums = 0, 2, 0

    def all_reduce(self, values):
        self.sums += 1


def test_a_decode_step_that_a_model_compiles_on_metal_still_has_its_sums(tmp_path, monkeypatch):
    folder = write_checkpoint("kimi_k3", tmp_path, num_attention_heads=4, num_key_value_heads=2)
    model, peers = skeleton(Checkpoint(folder), trust_remote_code=False), CountingPeers()
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    # The sums are only counted, so nothing is computed or given to a C++ compiler.
    monkeypatch.setattr(
        "exo_jupyter.engines.mlx.parallel.group.to_host", lambda array: np.zeros(array.shape, "f")
    )
    slicing = ModelSlice(model, TensorShare(Portion((0, 2), (0, 0), (0, 32)), peers), plain_head=True)
    slicing.add_sums()
    caches, counts = make_prompt_cache(model), []
    for tokens in (3, 1):
        peers.sums = 0
        with slicing.joined():
            model(mx.zeros((1, tokens), mx.int32), cache=caches)
        counts.append(peers.sums)
    assert counts[0] == counts[1] > 0
