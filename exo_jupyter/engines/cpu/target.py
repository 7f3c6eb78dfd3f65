"""The processor that the kernels are compiled for."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from typing import Any, Self

import llvmlite.binding as llvm

from exo_jupyter.engines.cpu.storage import FloatFormat, Storage

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}  # the bits that Linux gives them


@dataclass(frozen=True)
class CompileTarget:
    triple: str
    cpu: str
    features: str  # as LLVM lists them: "+avx2,-avx512f"

    @classmethod
    def current(cls) -> Self:
        """This machine's, unless Numba's own variables ask for another."""
        cpu, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
        if features is None:
            features = "" if cpu else _host_features()
        return cls(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def widens_halves(self) -> bool:
        """Whether it has an instruction from float16 to float32."""
        return self.is_arm or self.has("f16c")

    @property
    def dots_bytes(self) -> bool:
        """Whether it has VNNI, or ARM's counterpart."""
        return self.has("dotprod" if self.is_arm else "avx512vnni" if self.lanes == 16 else "avxvnni")

    def narrows(self, storage: Storage) -> bool:
        """Whether a product with such a matrix is faster if its inputs have half the bits."""
        if not storage.bits:
            return storage.format is FloatFormat.BF16 and self.has("bf16" if self.is_arm else "avx512bf16")
        # AVX2 sums bytes' products in 16 bits, which is too little room for 8-bit weights.
        return self.dots_bytes or (self.has("avx2") and storage.bits == 4)

    @property
    def lanes(self) -> int:
        """The floats in a vector of the matrix kernel."""
        return 16 if self.has("avx512bw") else 8

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        reloc = "static" if self.triple.startswith("x86") else "default"
        return llvm.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=3, reloc=reloc, codemodel="jitdefault", jit=True
        )


def _host_features() -> str:
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on every system
        return ""
    if (sys.platform, platform.machine()) == ("linux", "aarch64"):  # where its list is incomplete
        capabilities = ctypes.CDLL(None).getauxval
        features |= {name: bool(capabilities(word) >> bit & 1) for name, (word, bit) in _ARM_FEATURES.items()}
    return str(features.flatten())
