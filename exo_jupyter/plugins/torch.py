"""Declares the torch engine."""

import os
import platform

from exo_jupyter.plugins.declaration import (
    AutoOrder,
    EngineCosts,
    EngineDeclaration,
    Gpu,
    Lack,
    installed_version,
)

DEVICE_VARIABLE = "EXO_JUPYTER_TORCH_DEVICE"  # "cpu" leaves a host's GPU alone
_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's, and that of WSL


def _gpu() -> Gpu | None:
    if os.environ.get(DEVICE_VARIABLE, "").strip().lower() == "cpu":
        return None
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return Gpu("MPS", "import torch; print(*2 * [torch.mps.recommended_max_memory()])", unified=True)
    if (installed_version("torch") or "").endswith("+cpu") or not any(map(os.path.exists, _DRIVERS)):
        return None
    advice = "Check that `nvidia-smi` works, and that this build of PyTorch suits the driver that it shows."
    return Gpu("CUDA", "import torch; print(*torch.cuda.mem_get_info()[::-1])", advice=advice)


def _lack() -> Lack | None:
    if (device := os.environ.get(DEVICE_VARIABLE, "")).strip().lower() in ("", "auto", "cpu"):
        return None
    remedy = "it can only be cpu or auto, and CUDA_VISIBLE_DEVICES chooses a GPU"
    return Lack(f"{DEVICE_VARIABLE} is {device!r:.40}: {remedy}")


ENGINE = EngineDeclaration(
    summary="transformers' own model code, on CPUs, CUDA and MPS",
    engine="exo_jupyter.engines.torch.engine:TorchEngine",
    survey="exo_jupyter.engines.torch.survey:survey",
    screen="exo_jupyter.engines.checkpoint.stock:require_stock",
    capabilities=("cache_access", "swap", "probes", "weights", "gradients"),
    requires=("torch",),
    model_code="transformers",
    extra="torch",
    check=_lack,
    gpu=_gpu,
    costs=EngineCosts(process_bytes=450e6),
    auto=AutoOrder(on_cpu=30, on_gpu=30),
)
