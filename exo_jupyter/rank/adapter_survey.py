"""The helper process that sizes a model's adapters, and refuses any that would not run as trained."""

from functools import cache
from pathlib import Path
from typing import Any

from exo_jupyter.engines.checkpoint.folder import Checkpoint
from exo_jupyter.protocol.errors import LoadError
from exo_jupyter.protocol.messages.helper import serve
from exo_jupyter.protocol.messages.rank import AdapterSurvey
from exo_jupyter.protocol.model_spec import AdapterFacts, SurveyedAdapters
from exo_jupyter.rank.adapters import default_tokenizer, read_from
from exo_jupyter.rank.text_worker.adapter_tokenizer import difference, own_tokenizer, tuned_tokenizer


def survey_adapters(request: AdapterSurvey) -> SurveyedAdapters:
    model = request.model
    headers = Path(model.headers) if model.headers else None
    base, facts = Checkpoint(Path(model.folder), headers, description=request.description), {}
    for each in request.adapters:
        adapter = read_from(each, base)
        rank = max(update.rank for update in adapter.updates.values())
        facts[each.name] = AdapterFacts(rank, adapter.layer_bytes(request.n_layers))
    _require_one_tokenizer(request, base)
    return SurveyedAdapters(facts)


def _require_one_tokenizer(request: AdapterSurvey, base: Checkpoint) -> None:
    """A model has one tokenizer and one template for all its requests."""

    @cache
    def loaded(tuned: Path | None) -> Any:
        return tuned_tokenizer(base.folder, tuned, base.written["model_type"], request.trust_remote_code)

    used = default_tokenizer(request.adapters, base)
    for each in request.adapters:
        own = own_tokenizer(Path(each.folder), base.folder)
        if own != used and (found := difference(loaded(own), loaded(used))):
            anyway = " To run it with this model's, give a copy without the tokenizer's files."
            raise LoadError(
                f"The adapter {each.name!r} in {each.folder} was trained with {found} than this model uses. "
                f"Load it as a model of its own, with the adapter as the source.{anyway * bool(own)}"
            )


if __name__ == "__main__":
    serve(survey_adapters, AdapterSurvey)
