"""The tutorial runs as it is written, but for its installation and its port numbers."""

import contextlib
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.harness.loopback import free_port
from tests.harness.needs import REPOSITORY

PAGE = (REPOSITORY / "docs" / "tutorial.md").read_text()
PORTS = (7070, 7071, 9470, 9471)  # The page's: two shards, and their metrics.


def free_shift():
    """What to add to the page's ports so that all are free."""
    while True:
        shift = free_port() - PORTS[0]
        with contextlib.suppress(OSError, OverflowError), contextlib.ExitStack() as servers:
            for port in PORTS:
                servers.enter_context(socket.create_server(("127.0.0.1", port + shift)))
            return shift


class Terminals:
    """One terminal for `embank up`, and a shell that remembers its exports for the rest."""

    def __init__(self, folder):
        self.folder = folder
        self.exports = []
        self.cluster = None
        self.announced = None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        # On a busy machine, PyTorch's spinning threads would starve the shards.
        self.env = {**os.environ, "PATH": path, "no_proxy": "127.0.0.1", "OMP_NUM_THREADS": "1"}

    def start_cluster(self, command):
        self.stop_cluster()
        self.cluster = subprocess.Popen(
            shlex.split(command), cwd=self.folder, env=self.env, stdout=subprocess.PIPE, text=True
        )
        self.announced = self.cluster.stdout.readline().strip()

    def stop_cluster(self):
        if self.cluster:
            self.cluster.send_signal(signal.SIGTERM)  # As Ctrl-C, which a runner may ignore.
            self.cluster.communicate(timeout=60)

    def run(self, command):
        if command.startswith("export "):
            assert command == self.announced
            self.exports.append(command)
            return ""
        shell = ["bash", "-o", "pipefail", "-c", "\n".join([*self.exports, command])]
        done = subprocess.run(shell, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), command
        return done.stdout


@pytest.fixture
def terminals(tmp_path):
    terminals = Terminals(tmp_path)
    yield terminals
    terminals.stop_cluster()


def test_the_tutorial_trains_watches_saves_and_serves(terminals, tmp_path):
    shift = free_shift()
    ports = "|".join(map(str, PORTS))
    page = re.sub(rf"\b({ports})\b", lambda port: str(int(port[0]) + shift), PAGE)
    after_installing = page[page.index("## Start a cluster") :]
    outputs, shown = {}, []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", after_installing, re.DOTALL):
        if language == "python":
            (tmp_path / block.splitlines()[0].removeprefix("# ")).write_text(block)
        elif language == "text":
            shown.append(block)
        elif block.startswith("embank up"):
            terminals.start_cluster(block)
        else:
            for command in block.splitlines():
                outputs[" ".join(command.split()[:2])] = terminals.run(command)

    assert "2 of 2 shards up" in outputs["embank top"]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", outputs["python train.py"])]
    assert [losses[0], losses[-1]] == pytest.approx([5.5, 3.3], abs=0.1)
    assert re.search(r"model/users +10,000 .* SoftRprop", outputs["embank status"])
    shown_metrics, shown_films = shown
    assert sorted(outputs["curl -s"].splitlines()) == sorted(shown_metrics.splitlines())
    for printed in (outputs["python serve.py"], shown_films):
        films = [int(film) for film in re.findall(r"\d+", printed)]
        assert [film // 100 for film in films] == [7] * 5 + [2] * 5
        assert not {700, 701} & set(films)


def test_the_picture_shows_the_tutorials_tables_and_loads_nothing():
    picture = (REPOSITORY / "docs" / "top.svg").read_text()
    text = "".join(ElementTree.fromstring(picture).itertext())
    assert "model/users" in text
    assert "model/films" in text
    assert not re.search(r"url\((?!#)|href|@import|@font-face", picture)
