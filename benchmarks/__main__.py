"""python -m benchmarks [SECTION ...] [--rounds N] [--model NAME]... [--bits N]..."""

import argparse
import inspect
import os
import platform
import tempfile

from benchmarks import (
    adapters,
    bandwidth,
    batching,
    chat,
    drafting,
    evaluation,
    experts,
    inside,
    inspector,
    long_map,
    mlx_engine,
    planning,
    research,
    resources,
    scripts,
    sharing,
    speed,
    tensor,
    torch_engine,
    transports,
)
from benchmarks.figures import NAMES, Figure
from benchmarks.peers import accuracy
from benchmarks.peers import speed as peers
from benchmarks.peers.programs import WIDTHS

SECTIONS = {
    "speed": speed.generation,
    "peers": peers.against_peers,
    "bandwidth": bandwidth.against_memory,
    "accuracy": accuracy.against_float32,
    "transformers": peers.against_transformers,
    "long-context": peers.after_a_long_prompt,
    "experts": experts.against_dense,
    "loading": speed.loading,
    "script": scripts.second_run,
    "concurrency": batching.concurrency,
    "adapters": adapters.mixed_batch,
    "pipeline": batching.pipeline,
    "pipeline-small": batching.small_pipeline,
    "tensor": tensor.one_request,
    "transports": transports.encrypted,
    "speculation": batching.speculation,
    "draft": drafting.prose,
    "draft-futile": drafting.futile,
    "queue": batching.queue,
    "long-map": long_map.costs,
    "fairness": sharing.fairness,
    "forks": sharing.forks,
    "isolation": sharing.isolation,
    "cache-bits": sharing.cache_bits,
    "overhead": mlx_engine.overhead,
    "operations": mlx_engine.operations,
    "blas": mlx_engine.products,
    "torch": torch_engine.against_plain,
    "caches": inside.caches,
    "probes": inside.probes,
    "research": research.research,
    "evaluation": evaluation.against_hf,
    "memory": resources.memory,
    "idle": resources.idle,
    "plan": planning.predictions,
    "scale": planning.scale,
    "chat": chat.widget,
    "inspector": inspector.full_context,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of this many")
    sources = {name.split()[0].lower(): source for source, name in NAMES.items()}
    parser.add_argument("--model", action="append", type=str.lower, choices=sources, help=_narrows("sources"))
    parser.add_argument("--bits", action="append", type=int, choices=WIDTHS, help=_narrows("widths"))
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    given = {"sources": [sources[name] for name in arguments.model or ()], "widths": arguments.bits}
    chosen = {parameter: values for parameter, values in given.items() if values}
    for section in arguments.sections or SECTIONS:
        if not all(section in _sections_with(parameter) for parameter in chosen):
            parser.error(f"{section!r} has no such choice: --help lists the sections for --model and --bits")
    os.environ.pop("EXO_JUPYTER_SOCKET", None)  # measure models of our own, not a running server's
    no_saved_hosts = tempfile.TemporaryDirectory()
    os.environ["XDG_CONFIG_HOME"] = no_saved_hosts.name
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print(Figure.HEADER)
    for section in arguments.sections or SECTIONS:
        for figure in SECTIONS[section](arguments.rounds, **chosen):
            print(figure, flush=True)


def _sections_with(parameter: str) -> list[str]:
    return [name for name, section in SECTIONS.items() if parameter in inspect.signature(section).parameters]


def _narrows(parameter: str) -> str:
    return f"only this one, in {', '.join(_sections_with(parameter))}; can be repeated"


if __name__ == "__main__":  # and not in a process that a section spawns
    main()
