"""Large calls split over threads. Each item is computed whole by one, so results do not change."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# Elements that one thread must have, so that its share takes far longer than waking it.
_LEAST_WORK = 1 << 20
_PARTS_PER_THREAD = 4  # Items differ in cost, so threads take small parts as they come free.


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count - 1, "embank-kernel") if count > 1 else None

    def split(self, run: Callable[..., int], items: int, work: int, *arguments: object) -> int:
        """The sum of `run(first, last, *arguments)` over ranges that cover the items."""
        if self._pool is None or (threads := min(self.count, work // _LEAST_WORK, items)) < 2:
            return run(0, items, *arguments)
        parts = min(threads * _PARTS_PER_THREAD, items)
        waiting = iter(range(parts))

        def work_through() -> int:
            return sum(
                run(items * part // parts, items * (part + 1) // parts, *arguments)
                for part in waiting
            )

        helpers = [self._pool.submit(work_through) for _ in range(threads - 1)]
        total = work_through()
        return total + sum(helper.result() for helper in helpers if not helper.cancel())
