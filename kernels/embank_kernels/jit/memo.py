"""Compiled code in memory: shared while anything uses it, and freed soon after.

Requests choose widths, types and rules, so a cache that kept every kernel would grow for as long as
a shard runs. Whoever stores a kernel's raw address must also hold the kernel itself.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")


def shared(
    make: Callable[..., T], recent: int, lock: AbstractContextManager[Any]
) -> Callable[..., T]:
    """Memoise `make`, keeping the `recent` latest results and any that are still referenced.

    `make` runs under `lock`, so compilations take their peak of memory one at a time, and threads
    that miss together compile once. A hit never waits, and a recent one runs no Python.
    """
    alive: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()

    @functools.lru_cache(maxsize=recent)
    def get(*args: Any, **kwargs: Any) -> Any:
        key = (args, *kwargs.items())
        if (made := alive.get(key)) is not None:
            return made
        with lock:
            if (made := alive.get(key)) is None:
                made = alive[key] = make(*args, **kwargs)
            return made

    return get
