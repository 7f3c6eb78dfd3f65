"""Other processors than this one, and two ways to run their tiles here.

QEMU runs ARM's code as it is. It has no AVX-512 or VNNI, so for those each instruction that this processor
may lack is replaced by plain arithmetic, written from Intel's description of it.
"""

import ctypes
import re
import subprocess
from dataclasses import dataclass

import llvmlite.binding as llvm
import numpy as np

from exo_jupyter.engines.cpu.kernels.tile import tile_source
from exo_jupyter.engines.cpu.target import CompileTarget
from tests.support.programs import require_programs

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = "+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512vl,+avx512dq"
TARGETS = {
    "x86-64": CompileTarget(_X86, "generic", ""),
    "AVX2": CompileTarget(_X86, "znver3", _AVX2),
    "AVX-VNNI": CompileTarget(_X86, "alderlake", f"{_AVX2},+avxvnni"),
    "AVX-512": CompileTarget(_X86, "skylake-avx512", _AVX512),
    "AVX-512 VNNI BF16": CompileTarget(_X86, "znver4", f"{_AVX512},+avx512vnni,+avx512bf16"),
    "ARMv8": CompileTarget(_ARM, "generic", "+neon"),
    "ARM dotprod BF16": CompileTarget(_ARM, "neoverse-v1", "+neon,+dotprod,+bf16"),
}
HOST = CompileTarget.current()

# Reads the memory from stdin, calls `work` with its address, and writes it to stdout.
_ARM_START = """
.globl _start
_start:
    ldr x19, =memory; ldr x20, ={size}
    mov x0, 0; mov x1, x19; mov x2, x20; mov x8, 63; svc 0
    mov x0, x19; bl work
    mov x0, 1; mov x1, x19; mov x2, x20; mov x8, 64; svc 0
    mov x0, 0; mov x8, 93; svc 0
.lcomm memory, {size}
"""


def real_machine(target):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=3, reloc="static", codemodel="small"
    )


def run_tiles(target, calls, memory, folder):
    """`memory` after these calls of `tile`. An argument that is a list holds an offset into it."""
    body = []
    for number, arguments in enumerate(calls):
        names = [f"%a{number}_{i}" for i in range(len(arguments))]
        for name, each in zip(names, arguments, strict=True):
            body.append(
                f"{name} = add i64 " + (f"%base, {each[0]}" if isinstance(each, list) else f"0, {each}")
            )
        body.append(f"call void @exo_jupyter_tile({', '.join(f'i64 {name}' for name in names)})")
    work = "\ndefine void @work(i64 %base) {\n" + "\n".join(body) + "\nret void\n}"
    if target.is_arm:
        return _run_in_qemu(target, tile_source(target) + work, memory, folder)
    module, memory = llvm.parse_assembly(plain_source(target) + work), memory.copy()
    library = llvm.create_mcjit_compiler(module, HOST.machine())
    library.finalize_object()
    ctypes.CFUNCTYPE(None, ctypes.c_int64)(library.get_function_address("work"))(memory.ctypes.data)
    return memory


def _run_in_qemu(target, source, memory, folder):
    require_programs("qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld")
    (folder / "tiles.o").write_bytes(real_machine(target).emit_object(llvm.parse_assembly(source)))
    (folder / "start.s").write_text(_ARM_START.format(size=memory.nbytes))
    memory.tofile(folder / "before")
    processor = "max" if target.dots_bytes else "cortex-a53"
    script = f"""aarch64-linux-gnu-as start.s -o start.o && aarch64-linux-gnu-ld start.o tiles.o -o program &&
        qemu-aarch64 -cpu {processor} program <before >after"""
    subprocess.run(script, shell=True, check=True, cwd=folder, timeout=100)
    return np.fromfile(folder / "after", memory.dtype)


@dataclass(frozen=True)
class Emulated(CompileTarget):
    """An x86 target whose `plain_source` is compiled for this processor."""

    def machine(self):
        return HOST.machine()


def plain_source(target):
    """The tiles of an x86 target, with none of x86's own instructions."""
    source = tile_source(target)
    declaration = r'declare (<.*?>) @"llvm\.x86\.(.*?)"\((.*)\)'
    return re.sub(declaration, lambda match: _defined(*match.groups()), source).replace("llvm.x86.", "plain.")


def _defined(result, name, parameters):
    kinds = re.findall(r"<.*?>", parameters)
    lanes = int(re.match(r"<(\d+)", result)[1])
    wide = f"<{lanes} x i32>"

    def products(count, element, widen):
        """%p0, %p1, ...: for each lane, its `count` products of the elements of %a and %b."""
        whole, some = f"<{lanes * count} x {element}>", f"<{lanes} x {element}>"
        for i in range(count):
            mask = f"{wide} <" + ", ".join(f"i32 {lane * count + i}" for lane in range(lanes)) + ">"
            for operand, how in zip("ab", widen, strict=True):
                yield f"%{operand}w{i} = bitcast {kinds[-1]} %{operand} to {whole}"
                yield f"%{operand}s{i} = shufflevector {whole} %{operand}w{i}, {whole} poison, {mask}"
                yield f"%{operand}{i} = {how} {some} %{operand}s{i} to {wide}"
            yield f"%p{i} = mul {wide} %a{i}, %b{i}"

    if "vpdpbusd" in name:
        lines = [*products(4, "i8", ["zext", "sext"]), f"%s0 = add {wide} %c, %p0"]
        lines += [f"%s{i} = add {wide} %s{i - 1}, %p{i}" for i in (1, 2, 3)] + [f"ret {result} %s3"]
    elif "dpbf16ps" in name:
        lines = [*products(2, "i16", ["zext", "zext"])]
        for i in (0, 1):
            for operand in "ab":
                lines += [f"%{operand}h{i} = shl {wide} %{operand}{i}, splat (i32 16)"]
                lines += [f"%{operand}f{i} = bitcast {wide} %{operand}h{i} to {result}"]
            lines += [f"%f{i} = fmul {result} %af{i}, %bf{i}"]
        lines += [f"%s1 = fadd {result} %c, %f1", f"%s0 = fadd {result} %s1, %f0", f"ret {result} %s0"]
    elif "ub" in name:  # the sum of each pair saturates
        lines = [
            *products(2, "i8", ["zext", "sext"]),
            *(f"%t{i} = trunc {wide} %p{i} to {result}" for i in (0, 1)),
        ]
        lines += [
            f"%s = call {result} @llvm.sadd.sat.v{lanes}i16({result} %t0, {result} %t1)",
            f"ret {result} %s",
        ]
    else:
        lines = [*products(2, "i16", ["sext", "sext"]), f"%s = add {wide} %p0, %p1", f"ret {result} %s"]
    names = "cab"[-len(kinds) :]
    arguments = ", ".join(f"{kind} %{each}" for kind, each in zip(kinds, names, strict=True))
    return f'define {result} @"plain.{name}"({arguments}) {{\n' + "\n".join(lines) + "\n}"
