"""What a Mac's agent would report, and a Linux machine's."""

from msgspec.structs import replace

from exo_jupyter.protocol.messages.agent import HostReport

GIB = 2**30
MAC = HostReport(
    hostname="studio",
    platform="Darwin arm64",
    python="python3",
    python_version="3.12.0",
    packages={"mlx": "0.32.5", "mlx-metal": "0.32.5"},
    gpu=True,
    cores=12,
    total_memory=128 * GIB,
    free_memory=92 * GIB,
    free_disk=500 * GIB,
    interfaces=(),
    ssh_addresses=(),
    wired_limit=96 * GIB,
)
LINUX = replace(MAC, platform="Linux x86_64", packages={"numba": "0.68"}, gpu=False, wired_limit=0)
