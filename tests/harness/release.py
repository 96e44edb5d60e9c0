"""A release's own code, taken from git and run in other processes beside today's.

A release uses the libraries that are installed here. Its packages have the same names as today's,
so it is never imported into this process.
"""

import io
import os
import shutil
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness.needs import REPOSITORY
from tests.harness.processes import Shards

# The commit of each release, oldest first.
COMMITS = {"0.1.0": "3acf13507e8fea63e6c93e60d02d30a570a7a0ac"}

_SOURCES = ("client", "server", "protos", "kernels")


class MissingHistory(Exception):
    """This machine has no git, or this checkout lacks the release's commit."""


@dataclass(frozen=True)
class Release:
    """The source of a release, as `unpack` leaves it."""

    version: str
    folder: Path

    @property
    def python(self):
        """The command of a Python that, given `env`, imports this release and not today's code."""
        # -S skips the .pth file of the editable install, and -P the script's own folder.
        return [sys.executable, "-S", "-P"]

    @property
    def server(self):
        """The command of its `embank-server`, which also needs `env`."""
        return [*self.python, "-m", "embank_server"]

    @property
    def env(self):
        """The variables that `python` needs on top of this process's."""
        sources = [str(self.folder / source) for source in _SOURCES]
        libraries = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        return {"PYTHONPATH": os.pathsep.join(sources + libraries)}

    def run(self, *arguments, timeout=240):
        """Run `python` with these arguments, and return its standard output. Raises if it fails."""
        return subprocess.run(
            [*self.python, *map(str, arguments)],
            env=os.environ | self.env,
            stdout=subprocess.PIPE,
            text=True,
            timeout=timeout,
            check=True,
        ).stdout

    def shards(self, count=1, flags=()):
        """Start this release's shards on loopback. The caller closes them."""
        return Shards(count, flags, command=self.server, env=self.env)


def unpack(version, folder):
    """Write a release's source to `folder`, and return the `Release`.

    Raises:
        MissingHistory: Git or the commit is missing, as in a source archive or a shallow clone.
    """
    commit = COMMITS[version]
    if not shutil.which("git"):
        raise MissingHistory(f"needs git, to unpack release {version}")
    git = ["git", "-C", str(REPOSITORY)]
    if subprocess.run([*git, "cat-file", "-e", commit], capture_output=True).returncode:
        raise MissingHistory(
            f"needs commit {commit[:7]} (release {version}), which git cannot find in this checkout"
        )
    archive = subprocess.check_output([*git, "archive", "--format=zip", commit])
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return Release(version, Path(folder).resolve())


@pytest.fixture(scope="session", params=list(COMMITS))
def release(request, tmp_path_factory):
    """Each release in turn. Skips the test if the release cannot be had."""
    try:
        return unpack(request.param, tmp_path_factory.mktemp("release"))
    except MissingHistory as error:
        pytest.skip(str(error))
