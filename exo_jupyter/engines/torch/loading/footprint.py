"""What a model's weights cost a rank, for the planner: memory against the files' size, and which files."""

import math
from collections.abc import Collection, Iterable

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.torch.loading.matching import find_sources
from exo_jupyter.engines.torch.loading.skeleton import Model, aliases_of


class Footprint:
    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._state = model.state_dict(keep_vars=True)
        self._sources = find_sources(model, checkpoint)

    @property
    def weight_scale(self) -> float:
        """The bytes in memory for each byte in the files. Some modules stay in float32 whatever the dtype."""
        tensors, names = self._checkpoint.tensors, {*self._checkpoint.names}
        held = {
            tensors[name]: self._state[source.target].element_size()
            for source in self._sources.values()
            for name in source.stored
            if name in names and name in tensors
        }
        stored = sum(info.nbytes for info in held)
        return sum(math.prod(info.shape) * size for info, size in held.items()) / stored if stored else 1.0

    def files(self, needs: Iterable[Collection[str]]) -> tuple[tuple[str, ...], ...]:
        """The files that each of these sets of parameters is read from. A layer may share another's."""
        aliases, found = aliases_of(self._state), []
        for names in needs:
            sources = filter(None, (self._sources.get(alias) for name in names for alias in aliases[name]))
            files = {self._checkpoint.file_of(name).name for source in sources for name in source.stored}
            found.append(tuple(sorted(files)))
        return tuple(found)
