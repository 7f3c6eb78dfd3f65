"""The helper process that finds the faults in a model's files on which its ranks would fail.

It runs before a running model is stopped for a successor that does not fit beside it.
"""

from pathlib import Path

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.messages.agent import Done
from exo_jupyter.protocol.messages.helper import serve, tell
from exo_jupyter.protocol.messages.rank import Preflight, Progress
from exo_jupyter.rank.text_worker.jobs import load_vocabulary
from exo_jupyter.rank.worker import defaults_of, tokenizer_of


def check(request: Preflight) -> Done:
    tell(Progress("reading the weights' headers and the tokenizer"))
    headers = Path(request.headers) if request.headers else None
    checkpoint = Checkpoint(Path(request.folder), headers, description=request.description)
    for name in checkpoint.names:
        file = checkpoint.file_of(name)
        # Of a file that only other hosts hold, there is just the header here. Its checksum has been checked.
        if file in checkpoint.damaged and (file.exists() or not headers):
            checkpoint.require(name)
    vocabulary = load_vocabulary(tokenizer_of(checkpoint, request.vocab_size, request.trust_remote_code))
    defaults_of(checkpoint, vocabulary.tokenizer.eos_token_id)
    return Done()


if __name__ == "__main__":
    serve(check, Preflight)
