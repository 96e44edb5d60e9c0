"""From a kernel's builder function to machine code that runs without the GIL.

The first call of a `@kernel` function with some options runs the builder, which gives LLVM IR. LLVM
optimises that and emits an object file for this processor, an execution engine loads it, and
`entry` wraps it as a Python function. There are two caches: the function, in this process, by its
options; and the object file, on disk.

Invariant: the key on disk is a hash of the IR, LLVM's version, the target, and the processor's name
and features. So an edited kernel or another machine misses the cache, and nothing needs
invalidating. The optimiser's settings in this file are not part of the key.

Each kernel has its own engine, which its function keeps alive, so its code is freed with it.
"""

import functools
import hashlib
import os
import threading
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, cast

from embank_kernels.errors import Unavailable
from embank_kernels.jit import cache, entry
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.entry import Kernel

P = ParamSpec("P")

_BRIEF_BELOW = 1 << 15  # Elements. Some tens of microseconds.

# LLVM is not thread-safe, and a fork must not copy it halfway through a call.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Host(NamedTuple):
    """LLVM's binding, initialised, and the processor to compile for."""

    llvm: Any
    cpu: str
    features: str


def kernel(build: Callable[Concatenate[Builder, P], None]) -> Callable[P, Kernel]:
    """Turn `build(k, *options)` into a function from the options to the compiled kernel."""
    return _compiling(build, brief_below=0)


def linear_kernel(build: Callable[Concatenate[Builder, P], None]) -> Callable[P, Kernel]:
    """As `kernel`, for one whose time follows the lengths of its arrays.

    A short call then keeps the GIL. A request makes dozens, and with many trainers each release
    would hand the GIL to another thread, which takes far longer than the call.
    """
    return _compiling(build, _BRIEF_BELOW)


def _compiling(
    build: Callable[Concatenate[Builder, P], None], brief_below: int
) -> Callable[P, Kernel]:
    @functools.lru_cache(maxsize=512)
    def compiled(*args: Any, **kwargs: Any) -> Kernel:
        builder = Builder()
        build(builder, *args, **kwargs)
        with _lock:
            return entry.function(_entry(), _load(builder.module()), builder.arguments, brief_below)

    return cast(Callable[P, Kernel], compiled)


def register_bytes() -> int:
    """The size of the processor's widest vector registers, taken as at least 32 bytes."""
    return 64 if "+avx512f" in _host().features else 32


@functools.cache
def _entry() -> Any:
    for name, address in entry.symbols().items():
        _host().llvm.add_symbol(name, address)
    return _load(entry.SOURCE)


@functools.cache
def _host() -> _Host:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if name := os.environ.get("EMBANK_CPU"):
        return _Host(llvm, name, "")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # Some systems do not report them. LLVM then goes by the name.
        features = ""
    return _Host(llvm, llvm.get_host_cpu_name(), features)


def _load(source: str) -> Any:
    """An execution engine that holds the module's machine code."""
    llvm, cpu, features = _host()
    if "-f16c" in features and " half" in source:
        raise Unavailable("float16 needs a processor with F16C; use bfloat16 or float32")
    triple = llvm.get_process_triple()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, jit=True)
    identity = repr((llvm.llvm_version_info, triple, cpu, features, source))
    key = hashlib.sha256(identity.encode()).hexdigest()
    code = cache.load(key)
    if code is None:
        code = _compile(llvm, machine, source)
        cache.store(key, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _compile(llvm: Any, machine: Any, source: str) -> bytes:
    module = llvm.parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels choose their own vectors and unrolling, and these passes take most of the time.
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
