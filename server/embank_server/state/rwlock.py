"""A lock that lookups share, and that a change holds alone while it is applied."""

import threading


class _Shared:
    def __init__(self, gate: threading.Lock, room: threading.Lock) -> None:
        self._gate = gate
        self._room = room
        self._counting = threading.Lock()
        self._inside = 0

    def __enter__(self) -> None:
        with self._gate, self._counting:
            self._inside += 1
            if self._inside == 1:
                self._room.acquire()

    def __exit__(self, *_: object) -> None:
        with self._counting:
            self._inside -= 1
            if not self._inside:
                self._room.release()


class _Exclusive:
    def __init__(self, gate: threading.Lock, room: threading.Lock) -> None:
        self._gate = gate
        self._room = room

    def __enter__(self) -> None:
        with self._gate:
            self._room.acquire()

    def __exit__(self, *_: object) -> None:
        self._room.release()


class ReadWriteLock:
    """`with lock.shared:` or `with lock.exclusive:`. Neither is re-entrant.

    A writer holds `room` alone, and readers hold it together: the first takes it and the last
    releases it. Everyone first passes `gate`, which a waiting writer holds, so neither side
    starves.
    """

    def __init__(self) -> None:
        gate = threading.Lock()
        room = threading.Lock()
        self.shared = _Shared(gate, room)
        self.exclusive = _Exclusive(gate, room)
