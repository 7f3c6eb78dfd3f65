"""A model that misbehaves on cue, through code of its own, as a researcher's modified model might."""

from exo_jupyter.conformance import checkpoints

RAISES, HANGS, CRASHES, OVERFLOWS = 300, 301, 302, 303  # token ids
DELAYS = {304: 0.05, 305: 6.0}  # seconds in every step from then on
CRAWLS, DAWDLES = DELAYS

_CODE = f"""
import ctypes
import time

import mlx.core as mx
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs
tokens, delay = [], [0]


class Troubled(llama.MLP):
    def __call__(self, x):
        if {RAISES} in tokens:
            1 / 0
        if {HANGS} in tokens:
            time.sleep(3600)
        if {CRASHES} in tokens:
            ctypes.string_at(0)
        delay[:] = [seconds for token, seconds in {DELAYS}.items() if token in tokens] or delay
        time.sleep(delay[0])
        return super().__call__(x) * (float("nan") if {OVERFLOWS} in tokens else 1)


class Model(llama.Model):
    def __init__(self, args):
        super().__init__(args)
        self.layers[2].mlp.__class__ = Troubled

    def __call__(self, inputs, cache=None):
        tokens[:] = inputs[0].tolist() if inputs.size > 1 else []
        return super().__call__(inputs, cache)
"""


def write_faulty(folder):
    """Four layers; layer 2 misbehaves when a prompt chunk holds one of the tokens above."""
    checkpoints.write_random(folder, context=200_000, model_file="faulty.py")
    (folder / "faulty.py").write_text(_CODE)
    return folder
