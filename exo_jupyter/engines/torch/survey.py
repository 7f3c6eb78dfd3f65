"""Finds what only a model's code knows: its shape, its cuts, and whether this engine runs it rightly."""

from exo_jupyter.engines.checkpoint.config_reader import Unsupported
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.torch.dataflow import structure_of
from exo_jupyter.engines.torch.dry_run import as_refusal, dry_run
from exo_jupyter.engines.torch.loading.footprint import Footprint
from exo_jupyter.engines.torch.loading.skeleton import skeleton
from exo_jupyter.engines.torch.loading.weights import check_tensors
from exo_jupyter.engines.torch.pipeline_parallel import weights_of
from exo_jupyter.protocol.model_spec import EngineFacts, Structure, Survey


def survey(checkpoint: Checkpoint, request: Survey) -> tuple[Structure, EngineFacts]:
    """The layers, vocabulary, legal cuts and caches of a model, from its config and its files' headers."""
    if request.strategy == "tensor":
        raise Unsupported("it cannot divide a layer among ranks")
    with as_refusal():
        model = skeleton(checkpoint, request.dtype, request.trust_remote_code)
        check_tensors(model, checkpoint)
        found = dry_run(checkpoint, request.dtype, request.trust_remote_code)
    footprint, layers = Footprint(model, checkpoint), range(len(found.flow.layers))
    files = footprint.files(weights_of(found.flow, range(layer, layer + 1)) for layer in layers)
    scale = footprint.weight_scale
    facts = EngineFacts(found.layout.costs(request.cache_bits), scale, gpu_weight_scale=scale, files=files)
    return structure_of(found.flow), facts
