"""A shard that kills itself at a named point. The points wrap the product, which has no hooks."""

import itertools
import multiprocessing
import os
import signal
import socket
import threading

from embank_server import __main__ as server
from embank_server.disk import compaction, durability, folder, increments, log, recovery, snapshot
from embank_server.shard import Shard
from embank_server.tables import disk_rows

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
    """Keeps its port between lives."""

    def __init__(self, flags):
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self._flags = [f"--listen={self.address}", "--metrics-listen=127.0.0.1:0", *flags]
        self._process = None

    def start(self, point=None, count=1):
        """It dies when it comes to `point` for the `count`-th time."""
        self._reports, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_serve, args=(self._flags, point, count, theirs))
        with _STATUSES:
            process.start()
        self._process = process
        theirs.close()

    def wait_for_fault(self, seconds=120):
        """The point at which it killed itself."""
        assert self._reports.poll(seconds), "the fault did not fire"
        point = self._reports.recv()
        status = self._join()
        assert status == -signal.SIGKILL, f"it ended with {status} {point}"
        return point

    def stop(self):
        self._process.terminate()
        return self._join()

    def close(self):
        if self._process:
            self._process.kill()
            self._join()
        self._port.close()

    def _join(self):
        with _STATUSES:
            self._process.join()
            return self._process.exitcode


def _serve(flags, point, count, reports):
    def end_with_the_test():
        multiprocessing.parent_process().join()
        os._exit(1)

    def arrive():
        if next(arrivals) == count:
            reports.send(point)
            os.kill(os.getpid(), signal.SIGKILL)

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
        _tear_a_record(arrive, count)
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


def _tear_a_record(arrive, count):
    append, numbers = log.DiskLog.append, itertools.count(1)

    def torn(self, record, synced):
        start = self.file.size
        append(self, record, synced)
        if next(numbers) == count:
            self.file.cut(start + 1 + record.epoch % (self.file.size - start - 1))
        arrive()

    log.DiskLog.append = torn
