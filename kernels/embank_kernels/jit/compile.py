"""From a kernel's builder function to machine code that runs without the GIL.

The first call of a `@kernel` function with some options runs the builder, which gives LLVM IR. LLVM
optimises that and emits an object file for this processor, an execution engine loads it, and
`entry` wraps it as a Python function. There are two caches: the function, in this process, by its
options (`memo`); and the object file, on disk (`cache`).

Invariant: the key on disk is a hash of the IR, LLVM's version and settings, the target, and the
processor's name and features. So an edited kernel or another machine misses the cache, and nothing
needs invalidating.

Each kernel has its own engine, which holds nothing but its code and is freed with its function.
"""

import contextlib
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, cast

from embank_kernels.errors import Unavailable
from embank_kernels.jit import cache, ctypes_entry, entry, memo, symbols
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.entry import Kernel
from embank_kernels.jit.host import host

P = ParamSpec("P")

_BRIEF_BELOW = 1 << 15  # Elements. Some tens of microseconds.
# How many of one function's kernels are kept though nothing refers to them.
_RECENT, _RECENT_IF_HELD = 128, 8

_CODE_GENERATION = {"opt": 2, "jit": True}
# Kernels choose their own vectors and unrolling, and those passes take most of the time.
_OPTIMISATION = {
    "speed_level": 2,
    "loop_unrolling": False,
    "loop_vectorization": False,
    "slp_vectorization": False,
    "loop_interleaving": False,
}

# LLVM is not thread-safe, and a fork must not copy it halfway through a call.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_unused_engines: list[Any] = []


def kernel(build: Callable[Concatenate[Builder, P], None]) -> Callable[P, Kernel]:
    """Turn `build(k, *options)` into a function from the options to the compiled kernel."""
    return _compiling(build)


def linear_kernel(build: Callable[Concatenate[Builder, P], None]) -> Callable[P, Kernel]:
    """As `kernel`, for one whose time follows the lengths of its arrays.

    A short call then keeps the GIL. A request makes dozens, and with many trainers each release
    would hand the GIL to another thread, which takes far longer than the call.
    """
    return _compiling(build, brief_below=_BRIEF_BELOW)


def held_kernel(build: Callable[Concatenate[Builder, P], None]) -> Callable[P, Kernel]:
    """As `kernel`, for one that may be large. Its user must keep it, since few are cached."""
    return _compiling(build, recent=_RECENT_IF_HELD)


def _compiling(
    build: Callable[Concatenate[Builder, P], None], brief_below: int = 0, recent: int = _RECENT
) -> Callable[P, Kernel]:
    def make(*args: Any, **kwargs: Any) -> Kernel:
        builder = Builder(host().converts_float16)
        build(builder, *args, **kwargs)
        engine = _load(builder.module())
        if entry.knows_array_layout():
            function = entry.function(_entry(), engine, builder.arguments, brief_below)
        else:
            function = ctypes_entry.function(engine, builder.arguments, brief_below)
        weakref.finalize(function, _retire, engine).atexit = False
        _free_unused()
        return function

    return cast(Callable[P, Kernel], memo.shared(make, recent, _lock, any_thread=True))


def _retire(engine: Any) -> None:
    """Free an engine now, or else later if a compilation is running.

    It never waits, since a table is dropped while lookups are kept out.
    """
    _unused_engines.append(engine)
    if _lock.acquire(blocking=False):
        try:
            _free_unused()
        finally:
            _lock.release()


def _free_unused() -> None:
    while _unused_engines:
        _unused_engines.pop().close()


@functools.cache
def _entry() -> Any:
    for name, address in entry.symbols().items():
        host().llvm.add_symbol(name, address)
    return _load(entry.SOURCE)


def _target_machine() -> Any:
    llvm, triple, cpu, features, _ = host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, **_CODE_GENERATION)


def _load(source: str) -> Any:
    """An execution engine that holds the module's machine code."""
    llvm, triple, cpu, features, _ = host()
    settings = (llvm.llvm_version_info, _CODE_GENERATION, _OPTIMISATION)
    key = hashlib.sha256(repr((settings, triple, cpu, features, source)).encode()).hexdigest()
    code = cache.load(key)
    if code is None:
        code = _compile(llvm, source)
        cache.store(key, code)
    # The engine keeps its target machine. One that has compiled holds nearly a megabyte of tables,
    # so the engine gets a new one.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    object_file = llvm.ObjectFileRef.from_data(code)
    # Only once there is an engine does LLVM look among the process's own symbols.
    if missing := [n for n in symbols.imported(object_file) if not llvm.address_of_symbol(n)]:
        engine.close()
        object_file.close()
        raise Unavailable(
            f"a kernel for the processor {cpu} calls {', '.join(missing)}, which this process "
            "lacks; if EMBANK_CPU is set, unset it or name a newer processor"
        )
    engine.add_object_file(object_file)
    engine.finalize_object()
    return engine


def _compile(llvm: Any, source: str) -> bytes:
    with contextlib.ExitStack() as stack:
        own = stack.enter_context
        machine = own(_target_machine())
        # A context never frees the constants and types of its modules, so each has its own.
        module = own(llvm.parse_assembly(source, own(llvm.create_context())))
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        options = own(llvm.create_pipeline_tuning_options())
        for name, value in _OPTIMISATION.items():
            setattr(options, name, value)
        passes = own(llvm.create_pass_builder(machine, options))
        pipeline = passes.getModulePassManager()
        stack.callback(_free_pipeline, llvm, pipeline)
        pipeline.run(module, passes)
        return bytes(machine.emit_object(module))


def _free_pipeline(llvm: Any, pipeline: Any) -> None:
    """Free a pass manager. Its own `close` leaks 100 KiB: one base class hides `_dispose`."""
    if dispose := getattr(getattr(llvm, "NewPassManager", None), "_dispose", None):
        dispose(pipeline)
        pipeline.detach()
