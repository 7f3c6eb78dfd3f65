"""What is known about a model before any weight is read."""

from typing import Literal

from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.division import Division, Strategy
from exo_jupyter.protocol.memory import CacheCost
from exo_jupyter.protocol.wire import Message, Record

EngineName = Literal["mlx", "cpu"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


class Structure(Record, frozen=True):
    """The shape of a model, as an engine sees it."""

    n_layers: int
    vocab_size: int  # the width of the logits, which may exceed the tokenizer's vocabulary
    cuts: tuple[int, ...]  # a rank may start at layer c only if c is listed; ascending, within 1..n_layers-1
    cuts_reason: str = ""  # why the others are illegal, as a clause: "layers 3 to 5 share their keys"
    all_embed: bool = False  # whether layers after the first also read the embeddings or the head


class Part(Record, frozen=True):
    """Some of a model's tensors."""

    nbytes: int  # in memory
    read_bytes: int  # for each token: less where only some experts run
    files: tuple[str, ...] = ()


class EngineFacts(Record, frozen=True):
    caches: tuple[tuple[CacheCost, ...], ...]  # for each layer
    weight_scale: float = 1.0  # what a change of dtype does to the weights' size, on a CPU
    division: Division | None = None  # only if a tensor split is wanted
    gpu_weight_scale: float = 1.0


class Survey(Record, frozen=True):
    """What the survey is asked."""

    folder: str
    headers: str | None
    dtype: Dtype
    trust_remote_code: bool
    wants_mlx: bool  # the mlx engine takes seconds to ask, so it is left out if `cpu` will do
    bits: int | None = None  # to quantise to while loading
    strategy: Strategy = "pipeline"


class ModelFacts(Message, frozen=True):
    """The result of a survey: all that planning needs."""

    description: Description
    structure: Structure
    layers: tuple[Part, ...]
    embedding: Part  # held by the first rank
    head: Part  # held by the last
    bits: float  # for each weight
    work_bytes: int  # activations, for each token of a step
    engines: dict[EngineName, EngineFacts]
    declined: dict[EngineName, str] = {}  # why an engine cannot run it
    quantisable: bool = False  # whether the checkpoint takes `bits`
