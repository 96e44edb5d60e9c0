"""The error for a call whose arrays do not fit in the trainer's own memory.

A small request can have a huge result, since repeated ids travel once. Functions that every step
calls catch `MemoryError` themselves, which costs nothing. The others take the decorator.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from embank_kernels.errors import ResourceExhausted

P = ParamSpec("P")
T = TypeVar("T")


class OutOfMemory(ResourceExhausted, MemoryError):
    """The trainer's own memory is exhausted. Programs may also catch it as a `MemoryError`."""


def out_of_memory(error: MemoryError) -> OutOfMemory:
    if isinstance(error, OutOfMemory):
        return error
    wanted = f" ({error})" if str(error) else ""  # NumPy tells the size and the shape.
    return OutOfMemory(
        f"this process, not a shard, has no memory for the call's arrays{wanted}; "
        "use smaller batches"
    )


def explains_out_of_memory(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def explained(*arguments: P.args, **keywords: P.kwargs) -> T:
        try:
            return function(*arguments, **keywords)
        except MemoryError as error:
            raise out_of_memory(error) from None

    return explained
