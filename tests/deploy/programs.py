"""The programs that `.ci/install-programs` provides, and running them on loopback."""

import contextlib
import shutil
import subprocess

from tests.harness.needs import REPOSITORY, need

DEPLOY = REPOSITORY / "deploy"


def program(name):
    """Its path. The test is skipped if it is missing, unless $REQUIRE_PROGRAMS is set."""
    path = shutil.which(name, path=REPOSITORY / ".programs" / "bin") or shutil.which(name)
    if path is None:
        need(f"{name}; .ci/install-programs installs it")
    return path


def output(name, *arguments, **options):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{name} failed: {result.stdout}{result.stderr}")
    return result.stdout


@contextlib.contextmanager
def running(command, log, **options):
    """A server whose output goes to the file `log`."""
    with (
        open(log, "a") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
