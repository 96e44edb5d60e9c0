"""How long a trainer that is ending waits for the pushes that `push_async` has queued.

One that ends well waits for them all. One that fails waits only briefly: a push to a `Sync` table
may be held for the step's whole timeout, and whoever restarts the job is waiting for the exit.

Python does not tell a library the status given to `sys.exit`. So outside a `with` block, a `close`
in `finally` and a child of `multiprocessing`, that counts as ending well, and a long wait says why.
"""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be registered before ours.
import contextlib
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable

from embank.changes.queue import ChangeQueue

_GRACE_SECONDS = 1.0
_SECONDS_DURING_AN_ERROR = 10.0
_SECONDS_BEFORE_A_NOTICE = 3.0
_logger = logging.getLogger(__name__)


def before_threads_are_joined(hook: Callable[[], None]) -> None:
    """Run `hook` when the main thread ends, as `concurrent.futures` does with its own.

    `atexit` is too late: Python 3.12 starts no threads then, and `multiprocessing` skips it.
    """
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(hook)  # type: ignore[attr-defined]  # noqa: SLF001


def seconds_to_close(timeout: float) -> float | None:
    """How long `close` waits for queued pushes: less while an exception is being handled."""
    error = sys.exception()
    if error is None or isinstance(error, StopIteration | GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    if isinstance(error, Exception):  # It may be one that the trainer handles.
        return min(timeout, _SECONDS_DURING_AN_ERROR)
    return _GRACE_SECONDS


class Exit:
    """The end of this process. Make one in an exit hook."""

    def __init__(self) -> None:
        failed = _main_thread_raised() or _child_process_failed()
        self._deadline = time.monotonic() + _GRACE_SECONDS if failed else None

    def wait_for(self, queue: ChangeQueue) -> bool:
        """Returns whether its pushes have ended."""
        if self._deadline is not None:
            return queue.wait_or_warn(self._deadline - time.monotonic())
        if not queue.worker.wait(_SECONDS_BEFORE_A_NOTICE):
            _logger.warning(
                "embank: waiting for %d unfinished push_async before the exit; Ctrl-C gives up",
                len(queue.worker.pending),
            )
        return queue.worker.wait()


def _main_thread_raised() -> bool:
    """Prompts and test runners also set `last_traceback`, and go on."""
    last = getattr(sys, "last_traceback", None)
    return last is not None and last.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _child_process_failed() -> bool:
    """`multiprocessing` catches a child's error, and runs the hooks from where it has a status."""
    return any(
        frame.f_code.co_qualname == "BaseProcess._bootstrap" and frame.f_locals.get("exitcode")
        for frame, _ in traceback.walk_stack(sys._getframe())  # noqa: SLF001
    )
