"""Writes the Python that attaches to a running model, and that loads it the same way on another day."""

import msgspec

from exo_jupyter.cluster.deployment.deployment import Deployment
from exo_jupyter.config.load_options import DEFAULTS, default_name
from exo_jupyter.protocol.hosts import SLURM, Host, SlurmAllocation
from exo_jupyter.protocol.load_options import LoadOptions

_WIDTH = 88


def load_code(deployment: Deployment) -> str:
    arguments = [repr(deployment.options.source), *_keywords(deployment.options)]
    call = f"model = exo.load({', '.join(arguments)})"
    if len(call) > _WIDTH:
        call = "model = exo.load(\n" + "".join(f"    {each},\n" for each in arguments) + ")"
    use = "model.chat()" if deployment.info().has_chat_template else "model"
    return f"import exo_jupyter as exo\n\n{call}\n{use}"


def _keywords(options: LoadOptions) -> list[str]:
    given = msgspec.structs.asdict(options) | {"source": None, "card": None}
    given["engine"] = options.engine[0] if len(options.engine) == 1 else options.engine
    defaults = DEFAULTS | {"name": default_name(options.source)}
    return [f"{option}={_literal(value)}" for option, value in given.items() if value != defaults.get(option)]


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, Host):
        return repr(value.address) if value == Host(value.address) else f"exo.{value!r}"
    return repr(SLURM if isinstance(value, SlurmAllocation) else value)
