"""python -m benchmarks [SECTION ...] [--rounds N]"""

import argparse
import os
import platform
import tempfile
from functools import partial

from benchmarks import (
    batching,
    chat,
    drafting,
    inside,
    inspector,
    mlx_engine,
    peers,
    planning,
    resources,
    sharing,
    speed,
    tensor,
    transports,
)
from benchmarks.figures import LARGE, SMALL, Figure

SECTIONS = {
    "speed": speed.generation,
    "peers": peers.llama_cpp,
    "loading": speed.loading,
    "concurrency": batching.concurrency,
    "pipeline": partial(batching.pipeline, SMALL),
    "pipeline-large": partial(batching.pipeline, LARGE),
    "tensor": tensor.one_request,
    "transports": transports.encrypted,
    "speculation": batching.speculation,
    "draft": drafting.prose,
    "draft-futile": drafting.futile,
    "queue": batching.queue,
    "fairness": sharing.fairness,
    "forks": sharing.forks,
    "isolation": sharing.isolation,
    "cache-bits": sharing.cache_bits,
    "overhead": mlx_engine.overhead,
    "operations": mlx_engine.operations,
    "blas": mlx_engine.products,
    "caches": inside.caches,
    "probes": inside.probes,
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
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    os.environ.pop("EXO_JUPYTER_SOCKET", None)  # measure models of our own, not a running server's
    no_saved_hosts = tempfile.TemporaryDirectory()
    os.environ["XDG_CONFIG_HOME"] = no_saved_hosts.name
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print(Figure.HEADER)
    for section in arguments.sections or SECTIONS:
        for figure in SECTIONS[section](arguments.rounds):
            print(figure, flush=True)


if __name__ == "__main__":  # and not in a process that a section spawns
    main()
