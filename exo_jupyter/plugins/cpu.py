"""Declares the cpu engine."""

import sys

from exo_jupyter.plugins.declaration import AutoOrder, EngineCosts, EngineDeclaration, Lack

ENGINE = EngineDeclaration(
    summary="the popular families at full speed on Linux CPUs",
    engine="exo_jupyter.engines.cpu.engine:CpuEngine",
    survey="exo_jupyter.engines.cpu.survey:survey",
    capabilities=("cache_access", "swap", "probes", "weights", "adapters", "tensor_parallel"),
    quantises=True,
    requires=("numba",),
    check=lambda: None if sys.platform == "linux" else Lack("it needs Linux"),
    costs=EngineCosts(process_bytes=110e6, all_reduce_seconds=0.00001),
    auto=AutoOrder(on_cpu=20, on_gpu=20),
    isolated=False,
)
