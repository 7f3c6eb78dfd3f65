"""The processor that the kernels are compiled for."""

import os
from dataclasses import dataclass
from typing import Any, Self

import llvmlite.binding as llvm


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
    def widens_halves(self) -> bool:
        """Whether it has an instruction from float16 to float32."""
        return self.triple.startswith(("aarch64", "arm64")) or self.has("f16c")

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
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system
        return ""
