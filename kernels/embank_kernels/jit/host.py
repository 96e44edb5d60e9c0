"""The processor that kernels are compiled for: this machine's, or the one that `$EMBANK_CPU` names.

llvmlite cannot list LLVM's processors or their features, and LLVM aborts on a name that it does not
know. So a name is examined by compiling a few lines for it, and reading the assembly.

Invariant: whatever the name, no kernel uses an instruction that this machine lacks.
"""

import functools
import os
from typing import Any, NamedTuple

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import unquoted

# In 32-bit mode this is a conditional move on every 64-bit processor, and a branch on an unknown
# one, to which LLVM gives no features.
_CHOICE = """
define i32 @probe(i1 %which, i32 %a, i32 %b) {
  %sum = add i32 %a, 7
  %square = mul i32 %b, %b
  %chosen = select i1 %which, i32 %sum, i32 %square
  ret i32 %chosen
}
"""

# Its code differs with F16C, FMA, SSE4.1, AVX, AVX2 and AVX-512.
_ARITHMETIC = """
declare <16 x float> @llvm.fmuladd.v16f32(<16 x float>, <16 x float>, <16 x float>)
define void @probe(ptr %p, ptr %q) "min-legal-vector-width"="512" {
  %stored = load <16 x half>, ptr %p
  %x = fpext <16 x half> %stored to <16 x float>
  %y = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %x, <16 x float> %x, <16 x float> %x)
  store <16 x float> %y, ptr %p
  %n = load <16 x i32>, ptr %q
  %square = mul <16 x i32> %n, %n
  store <16 x i32> %square, ptr %q
  ret void
}
"""


class Host(NamedTuple):
    """LLVM's binding, initialised, and what to compile for."""

    llvm: Any
    triple: str
    cpu: str
    features: str
    converts_float16: bool  # Whether instructions do. Otherwise kernels use integer arithmetic.


@functools.cache
def host() -> Host:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple = llvm.get_process_triple()
    is_x86 = triple.startswith("x86_64")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not report them. LLVM then goes by the name.
        features = ""
    name = unquoted(os.environ.get("EMBANK_CPU", ""))
    if name in ("", "native"):
        converts = not is_x86 or "+f16c" in features
        return Host(llvm, triple, llvm.get_host_cpu_name(), features, converts)
    lacking = [feature for feature in features.split(",") if feature.startswith("-")]
    if is_x86:
        return _named_x86(llvm, triple, name, lacking)
    return Host(llvm, triple, name, ",".join(lacking), True)


def register_bytes() -> int:
    """The size of the processor's widest vector registers, taken as at least 32 bytes."""
    return 64 if "+avx512f" in host().features else 32


def _named_x86(llvm: Any, triple: str, name: str, lacking: list[str]) -> Host:
    if not _is_known_x86(llvm, name):
        raise InvalidArgument(
            f"EMBANK_CPU is {name!r}, but must be a processor that LLVM knows, such as x86-64-v2, "
            "x86-64-v3 or znver3; unset it to compile for this machine"
        )
    # Without "+64bit", LLVM aborts on the name of a 32-bit processor.
    features = ",".join(["+64bit", *lacking])
    code = _assembly(llvm, _ARITHMETIC, triple, name, features)
    if code != _assembly(llvm, _ARITHMETIC, triple, name, "+64bit"):
        raise InvalidArgument(
            f"EMBANK_CPU is {name!r}, which has instructions that this machine's processor "
            f"({llvm.get_host_cpu_name()}) lacks; name an older one, or unset it"
        )
    return Host(llvm, triple, name, features, "vcvtph2ps" in code)


def _is_known_x86(llvm: Any, name: str) -> bool:
    if name == "help" or not name.isascii():  # For "help", LLVM would print its lists.
        return False
    return name == "generic" or "cmov" in _assembly(llvm, _CHOICE, "i686-linux-gnu", name, "")


def _assembly(llvm: Any, source: str, triple: str, cpu: str, features: str) -> str:
    target = llvm.Target.from_triple(triple)
    machine = target.create_target_machine(cpu, features, codemodel="small")
    with machine, llvm.parse_assembly(source) as module:
        return str(machine.emit_assembly(module))
