"""Declares the mlx engine."""

import sys

from exo_jupyter.plugins.declaration import (
    CAPABILITIES,
    AutoOrder,
    EngineCosts,
    EngineDeclaration,
    Gpu,
    installed_version,
)

CUDA_BUILDS = ("mlx-cuda-12", "mlx-cuda-13")
_QUERY = (
    "import mlx.core as mx; info = mx.device_info(mx.gpu); "
    "most = info.get('max_recommended_working_set_size') or info['total_memory']; "
    "print(most, info.get('free_memory', most))"
)


def _gpu() -> Gpu | None:
    if installed_version("mlx-metal"):
        return Gpu("Metal", _QUERY, unified=True)
    for build in CUDA_BUILDS:
        if version := installed_version(build):
            pip = f"{sys.executable} -m pip"
            advice = (
                "Check that `nvidia-smi` works. If it does, mlx-cpu may have overwritten its files: run "
                f"`{pip} uninstall mlx-cpu {build}`, then `{pip} install {build}=={version}`."
            )
            return Gpu("CUDA", _QUERY, advice=advice)
    return None


ENGINE = EngineDeclaration(
    summary="mlx-lm's architectures, on Metal, CUDA and CPUs",
    engine="exo_jupyter.engines.mlx.engine:MlxEngine",
    survey="exo_jupyter.engines.mlx.survey:survey",
    capabilities=CAPABILITIES,
    quantises=True,
    requires=("mlx", "mlx-lm"),
    packages=("mlx-metal", *CUDA_BUILDS),
    gpu=_gpu,
    costs=EngineCosts(process_bytes=120e6, all_reduce_seconds=0.0001),
    auto=AutoOrder(on_cpu=40, on_gpu=10),
    isolated=False,
)
