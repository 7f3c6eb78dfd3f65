"""The mlx engine's inner sites against what transformers' modules are given. It needs PyTorch.

Run it with model types as arguments. It fails if any served site differs.
"""

import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import mlx.core as mx
import torch

from exo_jupyter.conformance.recorder import Recorder
from exo_jupyter.engines.base import Segment, Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from tests.engines.reference import oracle, tiny
from tests.engines.reference.configs.shared import tiny_settings

TOKENS = tiny.TOKENS[:13]
SITES = ("queries", "keys", "values", "residual_mid", "router", "neurons")


def theirs(folder):
    """For each site, all arrays of transformers' that might be it, whatever their layer."""
    model, found = oracle.load(folder), defaultdict(list)

    def spy(attend):
        def call(module, query, key, value, *args, **options):
            for site, array in zip(SITES[:3], (query, key, value), strict=True):
                found[site].append(array[0].transpose(0, 1))
            return attend(module, query, key, value, *args, **options)

        return call

    def note_inputs(module, args):
        if args and torch.is_tensor(args[0]) and args[0].numel() == len(TOKENS) * args[0].shape[-1]:
            site = "neurons" if getattr(getattr(module, "weight", None), "ndim", 0) == 2 else "residual_mid"
            found[site].append(args[0].reshape(len(TOKENS), -1).clone())
        if len(args) == 3 and hasattr(module, "num_experts") and not args[1].is_floating_point():
            none = torch.zeros(len(TOKENS), module.num_experts)
            found["router"].append(none.scatter(1, args[1], args[2]))

    with ExitStack() as stack, torch.no_grad():
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if attend := getattr(code, "eager_attention_forward", None):
                stack.enter_context(mock.patch.object(code, "eager_attention_forward", spy(attend)))
        for module in model.modules():
            module.register_forward_pre_hook(note_inputs)
        model(input_ids=torch.tensor([TOKENS]), use_cache=False)
    return {site: [array.numpy(force=True) for array in arrays] for site, arrays in found.items()}


def ours(folder):
    facts = tiny.facts_of(folder)
    layers = range(facts.structure.n_layers)
    checkpoint = Checkpoint(folder, description=facts.description)
    engine = make_engine("mlx", checkpoint, Shard(layers, "float32"), lambda *_: None)
    points = {(site, n) for site in SITES for n in layers if site not in engine.describe(n).unserved}
    probe = Recorder(frozenset(points))
    (result,) = engine.forward([Segment(0, 0, TOKENS, probe=probe)])
    if isinstance(result, Exception):
        raise result
    return probe.seen


def compare(model_type, folder):
    """The served sites that differ from transformers' in any layer."""
    tiny.write(folder, *oracle.save(model_type, tiny_settings(model_type), folder))
    candidates = theirs(folder)

    def is_right(site, values):
        alike = (each for each in candidates.get(site, []) if each.shape == values.shape)
        return any(tiny.compare(values, each).outcome == "right" for each in alike)

    return sorted({site for site, _, values in ours(folder) if not is_right(site, values)})


def main(model_types):
    mx.disable_compile()
    wrong = {}
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as folder:
            if sites := compare(model_type, Path(folder)):
                wrong[model_type] = sites
    return f"Not right: {wrong}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
