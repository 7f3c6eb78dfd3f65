"""Both engines' eviction from some heads, against the recorded logits of transformers."""

from itertools import pairwise

import numpy as np
import pytest

from exo_jupyter.conformance.driver import close, shard_of
from exo_jupyter.engines.base import Segment
from tests.engines.cpu import tiny
from tests.engines.reference.head_masks import FILE, ROWS, VARIANTS, evictions


@pytest.mark.parametrize("variant", VARIANTS)
def test_evicting_from_some_heads_equals_masking_them_in_transformers(tmp_path, engine_name, variant):
    engine = shard_of(engine_name, tiny.write(tmp_path, *tiny.model(variant)), range(4))
    masks, logits = evictions(engine.describe(0).kv_heads), []
    for start, end in pairwise([0, 70, 71, 110, 149, 150]):
        if start in masks:
            engine.evict(0, range(start), masks[start])
        (result,) = engine.forward([Segment(0, start, tiny.TOKENS[start:end], range(end - start))])
        logits.append(engine.fetch(result))
    with np.load(FILE) as recorded:
        close(np.concatenate(logits)[ROWS], recorded[variant])
