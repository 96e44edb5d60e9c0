"""A shard that kills itself at a named point. The points wrap the product, which has no hooks."""

import ctypes
import itertools
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading

from embank_server import __main__ as server
from embank_server.disk import compaction, durability, folder, increments, log, recovery, snapshot
from embank_server.shard import Shard
from embank_server.tables import disk_rows
from tests.harness.loopback import free_port

# Forking from a process that has imported the server makes a start several times as quick.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["embank_server.__main__"])
# Starting a process also collects the statuses of others. If another thread is reading one of
# them at that moment, multiprocessing reports it as 255.
_STATUSES = threading.Lock()

_BEFORE = {
    "before the log write": (log.DiskLog, "append"),
    "before a snapshot's moment": (folder.Folder, "start_snapshot"),
    "before a snapshot is adopted": (folder.Folder, "adopt_snapshot"),
    "before the manifest is replaced": (folder.Folder, "update"),
}
_AFTER = {
    "after the log write": (log.DiskLog, "append"),
    "before the answer": (Shard, "change"),
    "mid-snapshot": (snapshot, "write_section"),
    "after a snapshot": (durability.Durability, "snapshot"),
    "mid-recovery, in the snapshot": (recovery, "restore"),
    "mid-recovery, in the log": (Shard, "replay"),
}


class FaultyShard:
    """Keeps its port between lives. Its output is appended to the file `events`, if given."""

    def __init__(self, flags, events=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.flags = [f"--listen={self.address}", "--metrics-listen=127.0.0.1:0", *flags]
        self._events = events
        self._process = None

    def start(self, point=None, count=1, is_armed=True):
        """It dies when it comes to `point` for the `count`-th time since it was armed."""
        self._reports, theirs = _CONTEXT.Pipe(duplex=False)
        self._is_armed = _CONTEXT.RawValue(ctypes.c_bool, is_armed)
        arguments = (self.flags, point, count, self._is_armed, theirs, self._events)
        self._process = started(_serve, *arguments)
        theirs.close()

    def arm(self):
        self._is_armed.value = True

    def ends_within(self, seconds):
        """Whether its fault fires in that time, or it ends otherwise."""
        return self._reports.poll(seconds)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        return joined(self._process)

    def wait_for_fault(self, seconds=120):
        """The point at which it killed itself."""
        assert self._reports.poll(seconds), "the fault did not fire"
        point = self._reports.recv()
        status = joined(self._process)
        assert status == -signal.SIGKILL, f"it ended with {status} {point}"
        return point

    def stop(self):
        self._process.terminate()
        return joined(self._process)

    def close(self):
        if self._process:
            self.kill()


def started(function, *arguments):
    """A new process that calls the function."""
    process = _CONTEXT.Process(target=function, args=arguments)
    with _STATUSES:
        process.start()
    return process


def joined(process):
    """Wait until it has ended, and return its status."""
    multiprocessing.connection.wait([process.sentinel])
    with _STATUSES:
        process.join()
        return process.exitcode


def _serve(flags, point, count, is_armed, reports, events):
    def end_with_the_test():
        multiprocessing.parent_process().join()
        os._exit(1)

    def arrive(last_act=lambda: None):
        if is_armed.value and next(arrivals) == count:
            last_act()
            reports.send(point)
            os.kill(os.getpid(), signal.SIGKILL)

    if events:
        os.dup2(os.open(events, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    arrivals = itertools.count(1)
    threading.Thread(target=end_with_the_test, daemon=True).start()
    snapshot._PIECE_BYTES = 2048  # So that pushes come between the pieces of small tables.
    increments._LEAST_TABLE_BYTES = 0  # So that small tables get segments too.
    increments._MOST_BYTES_TO_TABLES = 4
    disk_rows._LEAST_FILE_BYTES = 4096  # So that small disk tables are compacted too.
    compaction._SLACK_BYTES = 0
    if point in _BEFORE:
        _wrap(*_BEFORE[point], before=arrive)
    elif point in _AFTER:
        _wrap(*_AFTER[point], after=arrive)
    elif point == "mid-write of the log":
        _tear_a_record(arrive)
    elif point == "before old files are removed":
        _wrap(durability.Durability, "start", before=lambda: _arm_removal(arrive))
    elif point == "at any moment":
        _wrap(durability.Durability, "start", after=lambda: _tick(arrive))
    else:
        assert point is None, point
    server._announce = lambda *_: None
    server.main([*flags, f"--parent={os.getppid()}"])


def _wrap(owner, name, before=lambda: None, after=lambda: None):
    original = getattr(owner, name)

    def wrapped(*arguments):
        before()
        result = original(*arguments)
        after()
        return result

    setattr(owner, name, wrapped)


def _arm_removal(arrive):
    _wrap(folder.Folder, "remove_unlisted", before=arrive)


def _tick(arrive):
    def run():
        while not threading.Event().wait(0.01):
            arrive()

    threading.Thread(target=run, daemon=True).start()


def _tear_a_record(arrive):
    append = log.DiskLog.append

    def torn(self, record, synced):
        start = self.file.size
        append(self, record, synced)
        arrive(lambda: self.file.cut(start + 1 + record.epoch % (self.file.size - start - 1)))

    log.DiskLog.append = torn
