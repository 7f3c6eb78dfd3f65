"""What `model` may be on the OpenAI routes: a loaded model or, as in vLLM, one of its adapters."""

from collections import Counter
from typing import NamedTuple

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.cluster.manager import Manager
from exo_jupyter.protocol.errors import ExoError
from exo_jupyter.protocol.llm.requests import AdapterChoice
from exo_jupyter.protocol.messages.client import ModelRef
from exo_jupyter.protocol.status import ModelInfo

_BASE = "base"  # stands for the base of a model that was loaded from an adapter


class Served(NamedTuple):
    id: str
    deployment: Deployment
    info: ModelInfo
    adapter: AdapterChoice = None

    @property
    def full_id(self) -> str:
        """One that no other model's adapter can make ambiguous."""
        return self.id if self.adapter is None else f"{self.info.name}:{self.adapter or _BASE}"


def served_models(manager: Manager) -> list[Served]:
    """Each usable model, and after it its adapters. One is listed by its name alone if that is free."""
    models = [Served(info.name, manager.find(ModelRef(info.name)), info) for info in manager.models()]
    usable = [each for each in models if each.info.status not in ("failed", "stopped")]
    uses = Counter(name for each in usable for name in each.deployment.options.adapters or ())

    def is_free(name: str) -> bool:
        return uses[name] == 1 and not any(
            m.id == name or m.deployment.options.is_known_as(name) for m in models
        )

    listed = []
    for model in usable:
        names = list(model.deployment.options.adapters or ())
        has_base = model.info.adapter(None) and _BASE not in names
        variants = (model._replace(adapter=name) for name in names + [""] * bool(has_base))
        listed += [
            model,
            *(v._replace(id=v.adapter if v.adapter and is_free(v.adapter) else v.full_id) for v in variants),
        ]
    return listed


def find_served(manager: Manager, name: str) -> Served:
    """Raises ExoError if `name` is neither a model's nor an adapter's."""
    try:
        deployment = manager.find(ModelRef(name))
    except ExoError as error:
        adapters = [each for each in served_models(manager) if each.adapter is not None]
        if found := next((each for each in adapters if name in (each.id, each.full_id)), None):
            return found._replace(id=name)
        listed = f" Their adapters are {', '.join(repr(each.id) for each in adapters)}." * bool(adapters)
        raise ExoError(f"{error}{listed}") from None
    return Served(deployment.options.name, deployment, deployment.info())
