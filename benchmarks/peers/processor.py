"""The instructions on which a comparison depends most."""

from pathlib import Path

# As Linux lists them, on x86 and on ARM.
_KINDS = {
    "BF16": ("avx512_bf16", "amx_bf16", "bf16"),
    "VNNI": ("avx512_vnni", "avx_vnni", "amx_int8", "asimddp", "i8mm"),
    "vectors": ("avx2", "avx512f", "asimd", "sve"),
}


def instructions() -> str:
    """Such as "BF16: none; VNNI: none; vectors: avx2"."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    found = {kind: ", ".join(name for name in names if name in flags) for kind, names in _KINDS.items()}
    return "; ".join(f"{kind}: {names or 'none'}" for kind, names in found.items())
