"""Shards that a test starts by hand, so that it can kill one and start it again on its port."""

import json
import os
import subprocess
import sys

from embank.cli.scrape import scrape

TODAY = (sys.executable, "-m", "embank_server")


class Shards:
    """`flags` may hold `{shard}`. `command` stands in for `python -m embank_server`.

    `start` uses `flags`, `command` and `env` as they then are, so a test may change them.
    """

    def __init__(self, count=1, flags=(), command=None, env=None):
        self.count = count
        self.flags = list(flags)
        self.env = env or {}
        self.command = command or TODAY
        self.addresses = ["127.0.0.1:0"] * count
        self.metrics_urls = [None] * count
        self.processes = [self._launch(shard) for shard in range(count)]
        try:
            for shard in range(count):
                self._wait(shard)
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def kill(self, shard):
        self.processes[shard].kill()
        self.processes[shard].wait()

    def stop(self, shard):
        """By SIGTERM. Returns the exit status."""
        self.processes[shard].terminate()
        return self.processes[shard].wait(60)

    def start(self, shard):
        self.processes[shard] = self._launch(shard)
        self._wait(shard)

    def close(self):
        for shard in range(self.count):
            self.kill(shard)

    def _launch(self, shard):
        flags = [
            *(f"--shard={shard}", f"--shards={self.count}", f"--parent={os.getpid()}"),
            *(f"--listen={self.addresses[shard]}", "--metrics-listen=127.0.0.1:0"),
            *(str(flag).replace("{shard}", str(shard)) for flag in self.flags),
        ]
        env = {**os.environ, **self.env}
        return subprocess.Popen([*self.command, *flags], stdout=subprocess.PIPE, text=True, env=env)

    def _wait(self, shard):
        with self.processes[shard].stdout as output:
            report = json.loads(output.readline() or '{"error": "the shard ended in silence"}')
        if "error" in report:
            raise RuntimeError(report["error"])
        self.addresses[shard], self.metrics_urls[shard] = report["address"], report["metrics_url"]


def metric(urls, name, **labels):
    """The sum over these shards of the samples that have this name and these labels."""
    return sum(scrape(url).total(name, **labels) or 0 for url in urls)
