"""Loads what a rank was assigned: its shard and, on rank 0, the tokenizer."""

from exo_jupyter.engines.base import Engine, Peers, Report, Shard, TensorShare
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.registry import make_engine
from exo_jupyter.protocol.files import read_json
from exo_jupyter.protocol.messages.rank import Assign
from exo_jupyter.rank.llm.input_processor import InputProcessor
from exo_jupyter.rank.llm.tokenizer import load_tokenizer
from exo_jupyter.text.generation_config import Defaults, read_defaults
from exo_jupyter.text.vocabulary import Vocabulary


def load_engine(checkpoint: Checkpoint, assign: Assign, peers: Peers | None, report: Report) -> Engine:
    report(f"starting the {assign.engine} engine", 0, 0)
    layers = range(assign.start, assign.stop)
    share = TensorShare(assign.portion, peers) if assign.portion and peers else None
    shard = Shard(layers, assign.dtype, assign.threads, assign.trust_remote_code, share)
    return make_engine(assign.engine, checkpoint, shard, report)


def load_inputs(checkpoint: Checkpoint, assign: Assign, report: Report) -> InputProcessor:
    report("loading the tokenizer", 0, 0)
    vocabulary, defaults = load_vocabulary(checkpoint, assign.limits.vocab_size, assign.trust_remote_code)
    return InputProcessor(vocabulary, defaults.with_card(assign.sampling), assign.limits.context)


def load_vocabulary(
    checkpoint: Checkpoint, size: int, trust_remote_code: bool
) -> tuple[Vocabulary, Defaults]:
    config, file = checkpoint.written, checkpoint.folder / "generation_config.json"
    tokenizer = load_tokenizer(checkpoint.folder, config["model_type"], trust_remote_code)
    defaults = read_defaults(config, read_json(file) if file.exists() else None, tokenizer.eos_token_id)
    return Vocabulary(tokenizer, size, config["model_type"]), defaults
