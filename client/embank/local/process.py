"""One shard as a child process, which can be started again on the ports that it first took."""

import io
import json
import os
import re
import signal
import subprocess
import sys
import urllib.parse
from collections.abc import Sequence

from embank_kernels.errors import Unavailable, about
from embank_protos.codecs import status

_STOP_SECONDS = 120.0  # A shard with a data folder takes a snapshot as it stops.
# Other EMBANK_ variables are flags, meant for a server that the user starts.
_INHERITED = ("EMBANK_CACHE_DIR", "EMBANK_CPU")
# A shard reports its start as one line of JSON. A library may print other lines before it.
_REPORT = re.compile(rb"^\{.*\n", re.MULTILINE)


class ShardProcess:
    """Making one starts it. `address` and `metrics_url` are empty until it has first served."""

    def __init__(self, shard: int, flags: Sequence[str], has_peer: bool = False) -> None:
        self.shard = shard
        self.name = f"a member of shard {shard}" if has_peer else f"shard {shard}"
        self.address = ""
        self.metrics_url = ""
        self._flags = flags
        self._printed = b""
        self._process = _start(flags)

    @property
    def pid(self) -> int:
        return self._process.pid

    def restart(self) -> None:
        """Once it has served and ended, start it on the same addresses."""
        metrics = urllib.parse.urlsplit(self.metrics_url).netloc
        self.wait()
        self._printed = b""
        self._process = _start(
            [*self._flags, f"--listen={self.address}", f"--metrics-listen={metrics}"]
        )

    def read_report(self, wait: bool) -> bool:
        """Whether the shard now serves. If it could not start, raises what it gave as the cause.

        After each start, call this until it returns true or raises.
        """
        output = self._process.stdout
        assert output
        os.set_blocking(output.fileno(), wait)
        while not (line := _REPORT.search(self._printed)):
            try:
                more = os.read(output.fileno(), io.DEFAULT_BUFFER_SIZE)
            except BlockingIOError:
                return False
            if not more:
                code = self._process.wait()
                raise Unavailable(f"{self.name} ended with status {code}; its output says why")
            self._printed += more
        output.close()
        report = json.loads(line[0])
        if "error" in report:
            raise about(self.name, status.from_code(report["code"], report["error"]))
        self.address = report["address"]
        self.metrics_url = report["metrics_url"]
        return True

    def ending(self) -> str | None:
        """How it ended, or `None` while it runs."""
        code = self._process.poll()
        return None if code is None else f"{self.name} has ended with status {code}"

    def terminate(self) -> None:
        self._process.terminate()
        self._process.send_signal(signal.SIGCONT)  # It may have been paused, to see a failover.

    def wait(self) -> None:
        """Wait until it has ended, and kill it if that takes too long."""
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()


def _start(flags: Sequence[str]) -> subprocess.Popen[bytes]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("EMBANK_") or name in _INHERITED
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "embank_server", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which may still need its shards.
    )
