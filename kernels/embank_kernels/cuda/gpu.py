"""One GPU: choosing it, its streams, and launching kernels on them."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import driver, runtime

from embank_kernels.cuda.compile import check_compiler, machine_code
from embank_kernels.cuda.grids import Grid
from embank_kernels.dtypes import UINT8, Array
from embank_kernels.errors import InvalidArgument, ResourceExhausted, Unavailable
from embank_kernels.jit import memo

T = TypeVar("T")

_MOST_PARAMETERS = 4095  # CUDA's limit, in words of 8 bytes.
_MOST_HELD = 256
# How many kernels are kept though nothing refers to them. A table holds those of its rule.
_RECENT_KERNELS = 1024
_RECENT_RULE_KERNELS = 16
_OUT_OF_MEMORY = 2  # The status in both the runtime's API and the driver's.
_FAILURES = (cupy.cuda.memory.OutOfMemoryError, runtime.CUDARuntimeError, driver.CUDADriverError)


class Queue:
    """A stream that one call has to itself, and what its unfinished work still uses.

    CuPy's pool hands a freed block out again at once, in the order of the stream that allocated it.
    An array from an earlier call, or pinned memory, must therefore outlive the work that reads it.
    """

    def __init__(self) -> None:
        # A blocking stream, so that work on the default stream is ordered with every call.
        self.stream = cupy.cuda.Stream()
        self.held: list[object] = []
        self.staged_bytes = 0
        self.finishes = 0

    def finish(self) -> None:
        self.stream.synchronize()
        self.held.clear()
        self.staged_bytes = 0
        self.finishes += 1


class _Thread(threading.local):
    def __init__(self) -> None:
        self.queue: Queue | None = None
        # Parameters go to the driver as one buffer, which is several times faster than CuPy's
        # conversion of each. Word 0 is their size.
        self.words = (ctypes.c_int64 * (1 + _MOST_PARAMETERS))()
        size = ctypes.addressof(self.words)
        self._description = (ctypes.c_int64 * 5)(1, size + 8, 2, size, 0)  # CU_LAUNCH_PARAM_*
        self.extra = ctypes.addressof(self._description)
        self.flag: Pinned | None = None


class Pinned:
    """Host memory from CuPy's pool that the GPU reads and writes directly."""

    def __init__(self, size: int) -> None:
        memory = cupy.cuda.alloc_pinned_memory(size)
        self.address: int = memory.ptr
        self.bytes: Array = np.frombuffer(memory, UINT8, size)


class _Module:
    """Machine code on the GPU, which is unloaded with its last kernel."""

    def __init__(self, code: bytes) -> None:
        self.loaded = cupy.cuda.Module()
        self.loaded.load(code)


class Kernel:
    def __init__(self, module: _Module, name: str) -> None:
        self._module = module
        self._function = module.loaded.get_function(name)
        self.address: int = self._function.ptr


class Gpu:
    def __init__(self, number: int) -> None:
        _check_present(number)
        self.number = number
        self._context = -1
        self._thread = _Thread()
        self._idle: list[Queue] = []
        compiling = threading.RLock()
        self._module = memo.shared(self._load, 0, compiling)
        self.kernel = memo.shared(self._kernel, _RECENT_KERNELS, compiling)
        self.rule_kernel = memo.shared(self._kernel, _RECENT_RULE_KERNELS, compiling)
        with self._selected():
            self._architecture = int(cupy.cuda.Device(number).compute_capability)
            check_compiler(self._architecture)
            self.total_memory: int = runtime.memGetInfo()[1]
            self._context = driver.ctxGetCurrent()

    def do(self, work: Callable[..., T], *arguments: Any) -> T:
        """`work(self, *arguments)` with this GPU current, and CUDA's errors as embank's."""
        if driver.ctxGetCurrent() != self._context:
            with self._selected():
                return work(self, *arguments)
        try:
            return work(self, *arguments)
        except _FAILURES as error:
            raise self._explained(error) from error

    def call(self) -> AbstractContextManager[None]:
        # Selecting the GPU costs as much as the rest of an empty call, and a step makes four.
        if driver.ctxGetCurrent() == self._context:
            return self._call()
        return self._selected_call()

    @property
    def queue(self) -> Queue | None:
        """That of the call which this thread is in."""
        return self._thread.queue

    def stream(self) -> int:
        return cupy.cuda.get_current_stream(self.number).ptr  # type: ignore[no-any-return]

    def wait(self) -> None:
        """For the current stream alone."""
        runtime.streamSynchronize(self.stream())

    def hold(self, used: object) -> None:
        """Keep something alive until the work queued so far is done. Outside a call, this waits."""
        if queue := self._thread.queue:
            queue.held.append(used)
        else:
            self.wait()

    def flag(self) -> Pinned:
        """This thread's word for a kernel to raise, lowered."""
        flag = self._thread.flag = self._thread.flag or Pinned(4)
        flag.bytes[0] = 0
        return flag

    def launch(
        self, kernel: Kernel, grid: Grid, arguments: Sequence[Any], scalars: Sequence[float] = ()
    ) -> None:
        """Arguments are integers, C-contiguous arrays or `None`, a struct's fields laid flat."""
        if not grid[0]:
            return
        thread = self._thread
        words = []
        for argument in arguments:
            if argument.__class__ is int:
                words.append(argument)
            elif argument is None:
                words.append(0)
            elif isinstance(argument, cupy.ndarray) and argument.flags.c_contiguous:
                words.append(argument.data.ptr)
            else:
                raise TypeError(f"argument {len(words)} of a kernel must be a C array on the GPU")
        layout = _layout(len(words), len(scalars))
        layout.pack_into(thread.words, 0, layout.size - 8, *words, *scalars)
        driver.launchKernel(kernel.address, *grid, 0, self.stream(), 0, thread.extra)
        if queue := thread.queue:
            queue.held.append((kernel, arguments))
            if len(queue.held) > _MOST_HELD:
                queue.finish()

    def _kernel(self, name: str, source: Callable[..., str], *settings: Any) -> Kernel:
        """The kernel of that name in `source(*settings)`."""
        return Kernel(self._module(source, *settings), name)

    def _load(self, source: Callable[..., str], *settings: Any) -> _Module:
        return _Module(machine_code(source(*settings), self._architecture))

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        thread = self._thread
        outer = thread.queue
        try:
            thread.queue = queue = outer or self._idle_queue()
            try:
                with queue.stream:
                    yield
            finally:
                thread.queue = outer
                queue.finish()
                if outer is None:
                    self._idle.append(queue)
        except _FAILURES as error:
            raise self._explained(error) from error

    @contextlib.contextmanager
    def _selected_call(self) -> Iterator[None]:
        with self._selected(), self._call():
            yield

    def _idle_queue(self) -> Queue:
        # The latest first: CuPy caches memory for each stream, so few streams waste least.
        try:
            return self._idle.pop()
        except IndexError:
            return Queue()

    @contextlib.contextmanager
    def _selected(self) -> Iterator[None]:
        # A thread that has used no GPU is not sent back to GPU 0, which would take memory there.
        previous = runtime.getDevice() if driver.ctxGetCurrent() else self.number
        try:
            runtime.setDevice(self.number)
            yield
        except _FAILURES as error:
            raise self._explained(error) from error
        finally:
            if previous != self.number:
                runtime.setDevice(previous)

    def _explained(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError) or getattr(error, "status", 0) == _OUT_OF_MEMORY:
            return ResourceExhausted(
                f"cuda:{self.number} has no memory left ({error}); "
                "use smaller tables or batches, or more shards"
            )
        return Unavailable(f"cuda:{self.number} failed: {error}")


@functools.lru_cache(maxsize=512)
def _layout(words: int, scalars: int) -> struct.Struct:
    if words + scalars > _MOST_PARAMETERS:
        raise InvalidArgument(
            f"the expression needs {words + scalars} parameters, three for an array and one for a "
            f"number, but a CUDA kernel takes {_MOST_PARAMETERS}"
        )
    return struct.Struct(f"={1 + words}q{scalars}d")


def _check_present(number: int) -> None:
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise Unavailable(
            f"cuda:{number} cannot be used ({error}); it needs an NVIDIA GPU that this process may "
            "see, and a driver as new as CuPy's CUDA version: check with nvidia-smi"
        ) from None
    if number >= count:
        present = ", ".join(f"cuda:{other}" for other in range(count)) or "no GPU"
        raise InvalidArgument(f"device is cuda:{number}, but this process sees only {present}")
