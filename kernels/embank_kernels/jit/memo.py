"""Compiled code in memory: shared while anything uses it, and freed soon after.

Requests choose widths, types and rules, so a cache that kept every kernel would grow for as long as
a shard runs. Whoever stores a kernel's raw address must also hold the kernel itself.
"""

import _thread
import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")


def shared(
    make: Callable[..., T], recent: int, lock: AbstractContextManager[Any], any_thread: bool = False
) -> Callable[..., T]:
    """Memoise `make`, keeping the `recent` latest results and any that are still referenced.

    `make` runs under `lock`, so compilations take their peak of memory one at a time, and threads
    that miss together compile once. A hit never waits, and a recent one runs no Python. If it
    can run on `any_thread`, it keeps off the main one.
    """
    alive: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()

    def make_once(key: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with lock:
            if (made := alive.get(key)) is None:
                made = alive[key] = make(*args, **kwargs)
            return made

    @functools.lru_cache(maxsize=recent)
    def get(*args: Any, **kwargs: Any) -> Any:
        key = (args, *kwargs.items())
        if (made := alive.get(key)) is not None:
            return made
        work = functools.partial(make_once, key, args, kwargs)
        return _off_the_main_thread(work) if any_thread else work()

    return get


def _off_the_main_thread(work: Callable[[], T]) -> T:
    """Run `work` on another thread if this is the main one.

    Compiling runs many finalizers, and Python drops a Ctrl-C that arrives in one.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    results: list[T] = []
    errors: list[BaseException] = []
    running = threading.Lock()
    running.acquire()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # There can be no more threads, as at exit.
        return work()
    try:
        running.acquire()
    except BaseException:
        if not (results or errors):  # The process must not exit while LLVM is at work.
            running.acquire()
        raise
    if errors:
        raise errors.pop()
    return results.pop()
