"""Granite: Llama with multipliers for the embedding, the scores, the updates and the logits."""

from collections.abc import Collection

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.cpu.families.decoder import read_decoder, read_layout, read_mlp, with_multipliers
from exo_jupyter.engines.cpu.spec import Spec
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("granite",)


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    mlp = read_mlp(config, biased=config.flag("mlp_bias"))
    return with_multipliers(read_decoder(description, config, read_layout(config), mlp), config)
