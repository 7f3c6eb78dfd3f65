"""The helper process that sizes a model's adapters, and refuses any that would not run as trained."""

from functools import cache
from pathlib import Path
from typing import Any

from exo_jupyter.config.adapter_files import named_base
from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.helper import serve
from exo_jupyter.protocol.messages.rank import AdapterFolder, AdapterSurvey
from exo_jupyter.protocol.model_spec import AdapterFacts, SurveyedAdapters
from exo_jupyter.rank.adapters import default_tokenizer, read_from
from exo_jupyter.rank.text_worker.adapter_tokenizer import (
    difference,
    own_tokenizer,
    splits_alike,
    tuned_tokenizer,
)


def survey_adapters(request: AdapterSurvey) -> SurveyedAdapters:
    model = request.model
    headers = Path(model.headers) if model.headers else None
    base = Checkpoint(Path(model.folder), headers, description=request.description)
    used, facts = default_tokenizer(request.adapters, base), {}

    @cache
    def tokenizer(tuned: Path | None) -> Any:
        return tuned_tokenizer(base.folder, tuned, base.written["model_type"], request.trust_remote_code)

    for each in request.adapters:
        adapter, own = read_from(each, base), own_tokenizer(Path(each.folder), base.folder)
        warning = "" if own == used else _compare(each, tokenizer(own), tokenizer(used), has_own=bool(own))
        if Path(each.folder) == base.folder and (name := named_base(base.folder)[0]) != model.source and name:
            warning += (
                f" The adapter {each.name!r} is applied to the weights beside it, though it names the base "
                f"{name!r:.200}. If it was merged into those, pass adapter=False, or it counts twice."
            )
        rank = max(update.rank for update in adapter.updates.values())
        facts[each.name] = AdapterFacts(rank, adapter.layer_bytes(request.n_layers), warning.strip())
    return SurveyedAdapters(facts)


def _compare(adapter: AdapterFolder, own: Any, used: Any, *, has_own: bool) -> str:
    """Refuses an adapter that needs another tokenizer than the one that all requests use, or may warn.

    Other rules for splitting text are no reason to refuse: transformers changes those of some whenever it
    saves them, and either way the ids spell the same text.
    """
    remedy = "To use that, load the adapter as the source of a model of its own."
    if found := difference(own, used):
        anyway = " To use this model's, give a copy without the tokenizer's files." * has_own
        raise LoadError(
            f"The adapter {adapter.name!r} in {adapter.folder} was trained with {found} than this model "
            f"has. {remedy}{anyway}"
        )
    if splits_alike(own, used):
        return ""
    return f"The adapter {adapter.name!r} has a tokenizer that splits some texts otherwise. {remedy}"


if __name__ == "__main__":
    serve(survey_adapters, AdapterSurvey)
