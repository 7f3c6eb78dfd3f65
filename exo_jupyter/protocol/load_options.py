"""How a model is to be loaded."""

import os

from exo_jupyter.protocol.cards import ModelCard
from exo_jupyter.protocol.hosts import Host, Hosts, SlurmAllocation
from exo_jupyter.protocol.model_spec import Dtype, Strategy
from exo_jupyter.protocol.transports import TransportChoice
from exo_jupyter.protocol.wire import Record

BITS = (4, 8)
CACHE_BITS = (8, 16)


class LoadOptions(Record, frozen=True):
    """The options of a load, checked and in one spelling, so that two ways to ask the same are equal."""

    source: str  # a Hub id, or an absolute path
    name: str
    ranks: int | None  # None: one for each host that is worth using
    hosts: Hosts | None  # None: this machine and the saved ones
    interface: str | None
    transport: TransportChoice
    strategy: Strategy
    split: tuple[int, ...] | None
    engine: tuple[str, ...]  # a name or "auto": one for all ranks, or one for each
    threads: int | None
    dtype: Dtype
    bits: int | None  # to quantise to while loading
    cache_bits: int | None  # of stored keys and values; None: as the activations
    draft: str | None  # a model that guesses tokens, given as `source` is
    adapters: dict[str, str] | None  # by name, each given as `source` is; a Hub id may end in @revision
    base: str | None  # likewise, for a `source` that is an adapter. None: the one that it names or holds
    context: int | None
    revision: str | None
    restarts: int
    step_timeout: float
    trust_remote_code: bool
    card: ModelCard | None  # no option: it is found by the source

    @property
    def is_folder(self) -> bool:
        return os.path.isabs(self.source)

    @property
    def sampling(self) -> dict[str, int | float]:
        """The defaults that come before those in the model's own files."""
        return self.card.sampling if self.card else {}

    def is_known_as(self, alias: str) -> bool:
        """Whether `alias` is its source or its card's short name. `name` plays no part."""
        return alias == self.source or bool(self.card and alias.lower() == self.card.name)

    def differences(self, other: "LoadOptions") -> list[str]:
        """This one's values of the options in which `other` differs."""
        mine, theirs = _as_typed(self), _as_typed(other)
        return [f"{option}={value!r}" for option, value in mine.items() if value != theirs[option]]


OPTIONS = tuple(field for field in LoadOptions.__struct_fields__ if field != "card")


def _as_typed(options: LoadOptions) -> dict[str, object]:
    values = {option: getattr(options, option) for option in OPTIONS}
    return values | {
        "its card's sampling": options.sampling,
        "engine": options.engine[0] if len(options.engine) == 1 else list(options.engine),
        "hosts": f"slurm (job {options.hosts.slurm_job})"
        if isinstance(options.hosts, SlurmAllocation)
        else options.hosts and [h.address if h == Host(h.address) else h for h in options.hosts],
    }
