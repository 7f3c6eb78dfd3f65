"""What the declarations alone say about choosing an engine: `auto`'s order, and who takes which option."""

from collections.abc import Mapping

from exo_jupyter.plugins.registry import declarations
from exo_jupyter.protocol.load_options import LoadOptions
from exo_jupyter.protocol.messages.agent import HostEngine


def auto_order(engines: Mapping[str, HostEngine]) -> list[str]:
    """The engines that `auto` would try on a host that has these, best first. Some may not run there."""
    places = {
        name: declaration.auto.on_gpu if engines[name].gpu else declaration.auto.on_cpu
        for name, declaration in declarations().items()
        if declaration.auto and name in engines
    }
    order = sorted(places, key=places.__getitem__)
    if order and engines[order[0]].gpu:  # what one engine refuses on a GPU is better left on it
        order.sort(key=lambda name: not engines[name].gpu)
    return order


def default_engine(engines: Mapping[str, HostEngine]) -> str | None:
    """The one that `auto` takes on such a host, for a model that all accept."""
    return next((name for name in auto_order(engines) if not engines[name].lack), None)


def unfit_engines(options: LoadOptions, *, has_adapters: bool) -> dict[str, str]:
    """Those whose declarations rule an option out, each with a clause that says so."""
    unfit = {}
    for name, declaration in declarations().items():
        if options.bits and not declaration.quantises:
            unfit[name] = f"it does not quantise, which bits={options.bits} asks for"
        elif has_adapters and "adapters" not in declaration.capabilities:
            unfit[name] = "it has no adapters"
        elif options.strategy == "tensor" and "tensor_parallel" not in declaration.capabilities:
            unfit[name] = "it has no tensor parallelism, which strategy='tensor' asks for"
    return unfit
