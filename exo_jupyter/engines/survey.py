"""The helper process that tells the Manager what only a model's code knows. It reads no weights."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from exo_jupyter.engines.checkpoint.config_reader import Unsupported, first_count
from exo_jupyter.engines.checkpoint.folder import GROUP, Checkpoint, quantization_of
from exo_jupyter.engines.checkpoint.quantised_formats import require_readable
from exo_jupyter.engines.checkpoint.weight_map import divide
from exo_jupyter.engines.registry import SurveyFunction, engine_survey
from exo_jupyter.plugins.registry import declaration_of, find_plugin
from exo_jupyter.protocol.errors import DAMAGED_CHECKPOINT, LoadError
from exo_jupyter.protocol.messages.helper import serve
from exo_jupyter.protocol.model_spec import EngineFacts, ModelFacts, Structure, Survey
from exo_jupyter.protocol.surveys import Surveyed

_TENSOR_BYTES = 2000  # of Python's objects, as measured. It shows where each expert has tensors of its own


def survey(request: Survey) -> Surveyed:
    """Raises LoadError for files that no engine need be asked about."""
    import_isolated(request)
    headers = Path(request.headers) if request.headers else None
    checkpoint = Checkpoint(Path(request.folder), headers, request.bits)
    require_readable(checkpoint)
    if checkpoint.bits and checkpoint.tensors and not checkpoint.has_groups():
        raise LoadError(
            f"No matrix of the model in {checkpoint.folder} can be quantised: their widths are not multiples "
            f"of {GROUP}. Leave out bits."
        )
    found, is_damaged = Surveyed(), False
    while orders := found.unsettled(request.orders):
        name = orders[0][0]
        try:
            if own := _installed_survey(name):
                found.accepted[name] = _facts(checkpoint, name, *own(checkpoint, request))
            elif is_damaged or _lacks_data(checkpoint, request):
                found.declined[name] = ""  # installing it would not help
            else:
                found.declined[name] = _absence(name, checkpoint, request)
        except (Unsupported, LoadError) as reason:
            found.declined[name] = str(reason)
            is_damaged |= getattr(reason, "code", None) == DAMAGED_CHECKPOINT
    return found


def import_isolated(request: Survey) -> None:
    """Reading a config imports transformers without PyTorch, unless an engine has imported that by then."""
    first = request.orders[0][0]
    if declaration_of(first).isolated:
        _installed_survey(first)


def _installed_survey(name: str) -> SurveyFunction | None:
    try:
        return engine_survey(name)
    except ModuleNotFoundError as error:
        if find_plugin(name).missing() or error.name in declaration_of(name).requires:
            return None
        raise


def _lacks_data(checkpoint: Checkpoint, request: Survey) -> bool:
    """Before a download, only the headers are here."""
    return any(file.exists() or not request.headers for file in checkpoint.damaged)


def _absence(name: str, checkpoint: Checkpoint, request: Survey) -> str:
    """How to install an engine. Raises Unsupported if that would not help."""
    if screen := declaration_of(name).screen:
        resolve_name(screen)(checkpoint, request)
    install = find_plugin(name).install_line()
    return f"it may run this model, but is not installed on the Jupyter machine. Install it with `{install}`."


def _facts(checkpoint: Checkpoint, name: str, structure: Structure, own: EngineFacts) -> ModelFacts:
    config = checkpoint.config
    parts = divide(checkpoint, structure.n_layers, _active_share(config))
    return ModelFacts(
        description=checkpoint.description,
        structure=structure,
        layers=parts.layers,
        embedding=parts.embedding,
        head=parts.head,
        bits=_bits(checkpoint),
        quantisable=checkpoint.is_quantisable(),
        work_bytes=_work_bytes(config),
        index_bytes=_TENSOR_BYTES * len(checkpoint.names),
        engines={name: own},
    )


def _active_experts(config: dict[str, Any]) -> int:
    return first_count(config, "num_experts_per_tok", "experts_per_token", "moe_topk")


def _active_share(config: dict[str, Any]) -> float:
    experts = first_count(config, "n_routed_experts", "num_local_experts", "num_experts")
    active = _active_experts(config)
    return active / experts if active and experts else 1.0


def _work_bytes(config: dict[str, Any]) -> int:
    hidden = first_count(config, "hidden_size", "n_embd", "d_model") or 4096
    inner = first_count(config, "intermediate_size") or 4 * hidden
    expert = first_count(config, "moe_intermediate_size") or inner
    # A token has a row of its own with each of its experts.
    return 4 * (6 * hidden + 2 * inner + _active_experts(config) * (expert + max(expert, hidden)))


def _bits(checkpoint: Checkpoint) -> float:
    quantization = {"bits": checkpoint.bits} if checkpoint.bits else quantization_of(checkpoint.config)
    if quantization is not None:
        return (first_count(quantization, "bits") or 4) + 0.5  # with each group's scale and bias
    wide = sum(info.nbytes * (1 if info.dtype == "F32" else -1) for info in checkpoint.tensors.values()) > 0
    return 32 if wide else 16


if __name__ == "__main__":
    serve(survey, Survey)
