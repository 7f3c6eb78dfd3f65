"""Which model a magic means."""

from exo_jupyter.client import loading
from exo_jupyter.client.model import Model
from exo_jupyter.commands.flags import Flag, UsageError

MODEL = Flag("--model", "which model (default: this kernel's last, else the only one running)", "NAME")


def chosen_model(name: str | None) -> Model:
    if name is not None:
        return loading.get(name)
    listed = {model.name: model for model in loading.models()}
    if last := next((name for name in loading.recent_names() if name in listed), None):
        return listed[last]
    candidates = [model for model in listed.values() if model.status != "failed"] or list(listed.values())
    if not candidates:
        raise UsageError("No model is loaded. Start one with: %exo load HuggingFaceTB/SmolLM2-360M-Instruct")
    if len(candidates) > 1:
        names = ", ".join(repr(model.name) for model in candidates)
        raise UsageError(f"Several models are running: {names}. Choose one with --model NAME.")
    return candidates[0]
