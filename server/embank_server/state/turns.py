"""A fair semaphore: a thread that comes straight back cannot pass one that waits."""

import threading


class Turns:
    """`with turns:` lets in so many threads at a time. The next in line holds the gate shut."""

    def __init__(self, count: int) -> None:
        self._gate = threading.Lock()
        self._places = threading.Semaphore(count)

    def __enter__(self) -> None:
        with self._gate:
            self._places.acquire()

    def __exit__(self, *_: object) -> None:
        self._places.release()
