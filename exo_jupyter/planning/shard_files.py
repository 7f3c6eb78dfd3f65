"""Works out which of a model's files each host needs."""

from collections import defaultdict
from collections.abc import Sequence

from exo_jupyter.protocol.files import Manifest
from exo_jupyter.protocol.model_spec import ModelFacts
from exo_jupyter.protocol.plans import PlannedRankInfo


def needed_files(
    manifest: Manifest, facts: ModelFacts, ranks: Sequence[PlannedRankInfo]
) -> dict[str, set[str]]:
    """The names of the files that each host's ranks read. Every host gets the small ones."""
    needs: dict[str, set[str]] = defaultdict(set)
    for rank in ranks:
        parts = list(facts.layers[rank.start : rank.stop])
        if rank.start == 0 or facts.structure.all_embed:
            parts.append(facts.embedding)
        if rank.stop == len(facts.layers) or facts.structure.all_embed:
            parts.append(facts.head)
        weights = {name for part in parts for name in part.files}
        needs[rank.host] |= {
            file.name for file in manifest.files if file.name in weights or not file.is_weights
        }
    return needs
