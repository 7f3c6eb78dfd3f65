"""The helper process that surveys a draft model, and refuses one that cannot guess for its model."""

import filecmp
from pathlib import Path

from msgspec.structs import replace

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.engines.survey import import_isolated, survey
from exo_jupyter.plugins.registry import declaration_of
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.helper import serve
from exo_jupyter.protocol.model_spec import DRAFT_BITS, DraftSurvey
from exo_jupyter.protocol.surveys import Surveyed
from exo_jupyter.rank.text_worker.tokenizer import load_tokenizer


def survey_draft(request: DraftSurvey) -> Surveyed:
    own = request.draft
    import_isolated(own)
    checkpoint = Checkpoint(Path(own.folder), Path(own.headers) if own.headers else None)
    _require_same_vocabulary(request, checkpoint.written["model_type"])
    quantises = checkpoint.is_quantisable() and declaration_of(own.orders[0][0]).quantises
    return survey(replace(own, bits=DRAFT_BITS if quantises else None))


def _require_same_vocabulary(request: DraftSurvey, draft_type: str) -> None:
    """Every token must have the same id in both. The embeddings' padding plays no part."""
    folders = Path(request.model_folder), Path(request.draft.folder)
    one, other = (folder / "tokenizer.json" for folder in folders)
    if one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False):
        return  # without the seconds that loading them takes
    trusted = request.draft.trust_remote_code
    ours, theirs = (
        {number: token for token, number in load_tokenizer(folder, kind, trusted).get_vocab().items()}
        for folder, kind in zip(folders, (request.model_type, draft_type), strict=True)
    )
    if differing := [
        number for number in ours.keys() | theirs.keys() if ours.get(number) != theirs.get(number)
    ]:
        first = min(differing)
        mine, its = (repr(each[first]) if first in each else "missing" for each in (ours, theirs))
        raise LoadError(
            f"It has another vocabulary than the model: token {first} is {its} in the draft, which has "
            f"{len(theirs):,}, and {mine} in the model, which has {len(ours):,}. Choose a smaller model with "
            "the same tokenizer, or leave out draft."
        )


if __name__ == "__main__":
    serve(survey_draft, DraftSurvey)
