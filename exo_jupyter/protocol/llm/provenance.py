"""What a result depends on besides its request: the model, and how it was run."""

from exo_jupyter.protocol.status import AdapterInfo
from exo_jupyter.protocol.wire import Record


class Provenance(Record, frozen=True, kw_only=True):
    """One launch of a model. The Manager tells rank 0 of it, which adds the digests."""

    source: str
    revision: str | None
    adapters: tuple[AdapterInfo, ...]
    engines: tuple[str, ...]  # of each rank
    strategy: str
    context: int
    dtype: str  # these three as they were asked for
    bits: int | None
    cache_bits: int | None
    versions: tuple[tuple[str, str], ...]  # by package, on the host of rank 0
    weights: str = ""
    config: str = ""
    tokenizer: str = ""  # with the chat templates
    generation: str = ""  # the defaults and the end tokens, from generation_config.json and the card
