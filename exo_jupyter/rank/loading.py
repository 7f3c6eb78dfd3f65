"""Loads what a rank was assigned: its shard and, on rank 0, the tokenizer."""

from exo_jupyter.engines.checkpoint import Checkpoint
from exo_jupyter.engines.choice import make_engine
from exo_jupyter.engines.interface import Engine, Peers, Report, Shard, Share
from exo_jupyter.engines.torchless import import_transformers
from exo_jupyter.engines.weight_files import read_json
from exo_jupyter.protocol.control import Assign
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.rank.admission import Admission
from exo_jupyter.text.defaults import read_defaults
from exo_jupyter.text.vocabulary import Vocabulary

_TOKENIZER_FILES = ("tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tokenizer.jsonl")


def load_engine(checkpoint: Checkpoint, assign: Assign, peers: Peers | None, report: Report) -> Engine:
    report(f"starting the {assign.engine} engine", 0, 0)
    layers = range(assign.start, assign.stop)
    share = Share(assign.portion, peers) if assign.portion and peers else None
    shard = Shard(layers, assign.dtype, assign.threads, assign.trust_remote_code, share)
    return make_engine(assign.engine, checkpoint, shard, report)


def load_admission(checkpoint: Checkpoint, assign: Assign, report: Report) -> Admission:
    report("loading the tokenizer", 0, 0)
    folder = checkpoint.folder
    # Without its files, transformers would build an empty tokenizer and raise nothing.
    if not any(file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)):
        raise LoadError(f"{folder} has no tokenizer. Copy the model's tokenizer.json and its config there.")
    import_transformers()
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=assign.trust_remote_code, local_files_only=True
        )
    except Exception as error:
        raise LoadError(
            f"The tokenizer in {folder} cannot be loaded: {type(error).__name__}: {error}"
        ) from None
    generation = read_json(folder / "generation_config.json")
    defaults = read_defaults(checkpoint.written, generation, tokenizer.eos_token_id).with_card(
        assign.sampling
    )
    vocabulary = Vocabulary(tokenizer, assign.limits.vocab_size, checkpoint.written.get("model_type", ""))
    return Admission(vocabulary, defaults, assign.limits.context)
