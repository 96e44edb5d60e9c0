"""Raises `KeyboardInterrupt` at each point of a call in turn."""

import collections
import gc
import inspect
import linecache
import sys

WITH_STATE = (
    "embank.rpc",
    "embank.session",
    "embank.changes.queue",
    "embank.changes.delivery",
    "embank.changes.push",
    "embank.changes.sync_ranks",
    "concurrent",
    "threading",
    "grpc",
)


class CtrlC:
    """Interrupts a call at the first point where it has not interrupted one before.

    The points are those where Python runs a signal's handler: the start of a function, the return
    of a built-in one, and each turn of a loop. A place in the code is two points, its first visit
    and its later ones, since a call passes it once for each of two shards.
    """

    def __init__(self):
        self.tried = set()
        self.caught = None  # Kept with its frames, as a notebook keeps the last error.

    def interrupts(self, call):
        self._visits = collections.Counter()
        before = len(self.tried)
        gc.disable()
        try:
            sys.settrace(self._on_line)
            sys.setprofile(self._on_call)
            call()
        except KeyboardInterrupt as interrupt:
            self.caught = interrupt
            return True
        finally:
            sys.setprofile(None)
            sys.settrace(None)
            gc.enable()
        assert len(self.tried) == before, "the interrupt was swallowed"
        return False

    def _on_call(self, frame, event, _):
        resumes = frame.f_code.co_flags & inspect.CO_GENERATOR
        if event == "c_return" or (event == "call" and not resumes):
            self._visit(frame, event)

    def _on_line(self, frame, event, _):
        if event == "line":
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
            if line.startswith(("for ", "while ")):
                self._visit(frame, event)
        return self._on_line

    def _visit(self, frame, event):
        if self._visits is not None and frame.f_globals["__name__"].startswith(WITH_STATE):
            place = frame.f_code, frame.f_lasti, event
            self._visits[place] += 1
            point = place, min(self._visits[place], 2)
            if point not in self.tried:
                self.tried.add(point)
                self._visits = None
                raise KeyboardInterrupt


def at_each_point(call, check, prepare=lambda: None):
    ctrl_c = CtrlC()
    interrupted = True
    while interrupted:
        prepare()
        interrupted = ctrl_c.interrupts(call)
        check()
    assert len(ctrl_c.tried) > 10
