"""Waiting for something that another thread or process will bring about."""

import time


def eventually(condition, what, seconds=90):
    """Return the first true value of `condition()`. A connection that fails counts as false.

    `what` names it in the failure. A function is called only then, so it can show the last state.
    """
    deadline = time.monotonic() + seconds
    while True:
        failure = None
        try:
            if found := condition():
                return found
        except OSError as error:
            failure = error
        if time.monotonic() > deadline:
            wanted = what() if callable(what) else what
            raise AssertionError(f"waited {seconds} s for {wanted}") from failure
        time.sleep(0.02)
