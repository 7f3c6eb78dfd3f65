"""Which of the Jupyter machine's engines a host can run, and what to do about the others."""

from exo_jupyter.cluster.hosts.errors import update_advice
from exo_jupyter.cluster.hosts.packages import unsendable
from exo_jupyter.plugins.registry import declaration_of, declarations, engine_names, find_plugin, rediscover
from exo_jupyter.protocol.hosts import Host, is_local
from exo_jupyter.protocol.messages.agent import HostEngine, HostReport


def engines_of(host: Host, report: HostReport, here: HostReport) -> dict[str, HostEngine]:
    """`here` is this machine's report. An engine that only the host knows cannot be surveyed, nor used."""
    if here.engines.keys() != set(engine_names()):  # a package has come or gone since this process looked
        rediscover()
    engines = {}
    for name, declaration in declarations().items():
        plugin, code = find_plugin(name), declaration.model_code or ""
        theirs, ours = (each.packages.get(code, "none") for each in (report, here))
        engine = report.engines.get(name)
        if engine is None:
            obstacle = "" if host.slurm_job else unsendable(plugin.distribution)
            remedy = obstacle[:1].upper() + obstacle[1:] or update_advice(host)
            if is_local(host):  # only this process has it on its path
                remedy = "Install it into Jupyter's environment, or name its folder in PYTHONPATH."
            engine = HostEngine(lack=f"the package {plugin.distribution} is not installed", remedy=remedy)
        elif not engine.lack and theirs != ours:
            lack = f"its {code} is {theirs}, and this machine's is {ours}"
            engine = HostEngine(lack=lack, remedy=update_advice(host))
        elif engine.remedy and not is_local(host):
            lacks_packages = any(each not in report.packages for each in declaration.requires)
            # The host's own line would install into an environment that the next setup replaces.
            first = f"Install it on this machine with `{plugin.install_line()}`. " if plugin.missing() else ""
            remedy = first + update_advice(host) if lacks_packages else f"Log in there. {engine.remedy}"
            engine = HostEngine(lack=engine.lack, remedy=remedy)
        engines[name] = engine
    return engines


def usable_engines(report: HostReport) -> list[str]:
    """Those that run on a host, and that this machine can survey a model for."""
    able = (name for name, engine in report.engines.items() if not engine.lack)
    return [name for name in able if name in declarations() and can_survey(name)]


def can_survey(name: str) -> bool:
    """The surveys that share a process need nothing that a plain install lacks."""
    return not (declaration_of(name).isolated and find_plugin(name).missing())
