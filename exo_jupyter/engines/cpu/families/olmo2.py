"""OLMo 2: a norm after each sublayer and none before, and norms of all queries and of all keys."""

from collections.abc import Collection
from dataclasses import replace

from exo_jupyter.engines.checkpoint.config_reader import ConfigReader
from exo_jupyter.engines.cpu.families.decoder import QUERY_KEY_NORMS, read_decoder, read_layout, read_mlp
from exo_jupyter.engines.cpu.spec import Norms, Spec
from exo_jupyter.protocol.description import Description

MODEL_TYPES = ("olmo2",)


def read(description: Description, config: ConfigReader, tensors: Collection[str]) -> Spec:
    layout = replace(
        read_layout(config),
        attention_norms=Norms(after="post_attention_layernorm"),
        mlp_norms=Norms(after="post_feedforward_layernorm"),
        wide_norms=QUERY_KEY_NORMS,
    )
    return read_decoder(description, config, layout, read_mlp(config))
