"""Freeing the memory of tables that have gone, without delaying any call."""

import threading
import weakref

from embank_server.tables.table import Table


def free_in_background(*tables: Table) -> None:
    """Have a thread of its own free the tables' memory, once all else has let go of them.

    Unmapping gigabytes takes long, and would otherwise fall to the change that holds the lock, or
    to the last lookup that reads a table.
    """
    waiting = []
    for table in tables:
        is_unused = threading.Event()
        weakref.finalize(table, is_unused.set).atexit = False
        waiting.append((is_unused, table.storage, table.index))

    def free() -> None:
        while waiting:
            waiting[-1][0].wait()
            waiting.pop()

    threading.Thread(target=free, name="embank-free", daemon=True).start()
