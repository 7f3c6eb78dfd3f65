"""The helper process that finds the faults in a model's files on which its ranks would fail.

It runs before a running model is stopped for a successor that does not fit beside it.
"""

from pathlib import Path

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.description import Description
from exo_jupyter.protocol.errors import LoadError, unusable_draft
from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.messages.agent import Done
from exo_jupyter.protocol.messages.helper import serve, tell
from exo_jupyter.protocol.messages.rank import Preflight, Progress
from exo_jupyter.rank.adapters import read_from
from exo_jupyter.rank.text_worker.jobs import load_vocabulary
from exo_jupyter.rank.worker import defaults_of, tokenizer_of


def check(request: Preflight) -> Done:
    tell(Progress("reading the weights' headers and the tokenizer"))
    checkpoint = _whole(request.model, request.description)
    load = tokenizer_of(checkpoint, request.adapters, request.vocab_size, request.trust_remote_code)
    vocabulary = load_vocabulary(load)
    defaults_of(checkpoint, vocabulary.tokenizer.eos_token_id)
    for adapter in (read_from(each, checkpoint) for each in request.adapters):
        for update in adapter.updates.values():
            if update.a.file.exists():  # else only other hosts hold it
                adapter.factors(update)
    if request.draft:
        try:
            _whole(request.draft)
        except LoadError as error:
            raise unusable_draft(request.draft.source, error) from None
    return Done()


def _whole(manifest: Manifest, description: Description | None = None) -> Checkpoint:
    """Raises LoadError if a file of weights is damaged."""
    headers = Path(manifest.headers) if manifest.headers else None
    checkpoint = Checkpoint(Path(manifest.folder), headers, description=description)
    for name in checkpoint.names:
        file = checkpoint.file_of(name)
        # Of a file that only other hosts hold, there is just the header here. Its checksum has been checked.
        if file in checkpoint.damaged and (file.exists() or not headers):
            checkpoint.require(name)
    return checkpoint


if __name__ == "__main__":
    serve(check, Preflight)
