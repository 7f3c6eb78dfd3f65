"""What a Mac's agent would report, and a Linux machine's."""

from msgspec.structs import replace

from exo_jupyter.protocol.messages.agent import HostEngine, HostReport

GIB = 2**30
_EXTRAS = {name: HostEngine(lack=f"{name} is not installed") for name in ("tinygrad", "torch")}
ON_A_MAC = {"cpu": HostEngine(lack="it needs Linux"), "mlx": HostEngine(gpu="Metal")} | _EXTRAS
ON_LINUX = {"cpu": HostEngine(), "mlx": HostEngine()} | _EXTRAS
MAC = HostReport(
    hostname="studio",
    platform="Darwin arm64",
    python="python3",
    python_version="3.12.0",
    packages={"mlx": "0.32.5", "mlx-metal": "0.32.5"},
    engines=ON_A_MAC,
    gpu_engines=frozenset({"mlx"}),
    cores=12,
    total_memory=128 * GIB,
    free_memory=92 * GIB,
    free_disk=500 * GIB,
    interfaces=(),
    ssh_addresses=(),
    wired_limit=96 * GIB,
)
LINUX = replace(
    MAC,
    platform="Linux x86_64",
    packages={"numba": "0.68"},
    engines=ON_LINUX,
    gpu_engines=frozenset(),
    wired_limit=0,
)
