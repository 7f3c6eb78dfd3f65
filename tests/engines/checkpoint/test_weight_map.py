"""The files that a plan gives a host, chosen by tensors' names, against what the engine asks for."""

import json
from itertools import pairwise

import mlx.core as mx

from exo_jupyter.cluster.weights.transfer_plan import needed_files
from exo_jupyter.engines.base import Shard
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.checkpoint.tensor_names import layer_of
from exo_jupyter.engines.mlx.engine import MlxEngine
from exo_jupyter.protocol.files import File, Manifest
from exo_jupyter.protocol.plans import PlannedRankInfo
from tests.engines.mlx.architectures import config_of, random_weights, save_checkpoint, write_checkpoint
from tests.engines.mlx.test_sweep import every_architecture
from tests.support.engines import surveyed

QUICK = ("llama", "gpt2", "gemma3n", "deepseek_v32", "mamba")


def scatter(folder):
    """A file for each layer, and one for each other tensor."""
    weights = mx.load(str(folder / "model.safetensors"))
    mx.eval(weights)
    (folder / "model.safetensors").unlink()
    files = {
        name: f"model-{name if layer_of(name) is None else layer_of(name)}.safetensors" for name in weights
    }
    for file in set(files.values()):
        mx.save_safetensors(
            str(folder / file), {name: weights[name] for name in weights if files[name] == file}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@every_architecture(QUICK)
def test_every_shard_loads_from_just_its_files(name, tmp_path):
    whole = tmp_path / "whole"
    write_checkpoint(name, whole)
    scatter(whole)
    facts = surveyed(whole, every=True)
    edges = [0, *facts.structure.cuts[:2], facts.structure.n_layers]
    ranks = [
        PlannedRankInfo(
            rank=n,
            host=f"host{n}",
            start=start,
            stop=stop,
            engine="mlx",
            threads=1,
            weight_bytes=0,
            cache_bytes=0,
            memory=0,
        )
        for n, (start, stop) in enumerate(pairwise(edges))
    ]
    manifest = Manifest(str(whole), None, str(whole), tuple(File(file.name, 0) for file in whole.iterdir()))
    needs = needed_files(manifest, facts, ranks)
    for rank in ranks:
        folder = tmp_path / rank.host
        folder.mkdir()
        for file in needs[rank.host]:
            (folder / file).symlink_to(whole / file)
        assert MlxEngine(
            Checkpoint(folder), Shard(range(rank.start, rank.stop)), lambda *_: None
        ).weight_bytes
        assert len(ranks) == 1 or len(needs[rank.host]) < len(manifest.files)


def test_a_vision_towers_layers_do_not_count_as_the_decoders(tmp_path):
    config = config_of("mistral3")
    weights = random_weights(config)
    tower = {
        f"vision_tower.transformer.layers.{n}.attention.q_proj.weight": mx.ones((64, 64)) for n in range(9)
    }
    projector = {"multi_modal_projector.linear_1.weight": mx.ones((64, 64))}
    parts = []
    for name, tensors in [("text", weights), ("whole", weights | tower | projector)]:
        folder = save_checkpoint(tmp_path / name, config, tensors)
        scatter(folder)
        facts = surveyed(folder, every=True)
        parts.append((facts.embedding, facts.layers, facts.head))
    assert parts[0] == parts[1]
