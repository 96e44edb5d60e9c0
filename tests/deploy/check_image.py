"""Builds deploy/Dockerfile with buildah, and trains on a shard that runs from the result.

    python -m tests.deploy.check_image [cuda] [trainer] [--torch VERSION] [--debian FOLDER]

It needs root, buildah and debootstrap on Debian, but no container engine and no registry. A minimal
Debian from this machine's mirror stands in for the base image, and gets this machine's pip
settings. Containers are chroots that share the machine's network and processes, so nothing here
tests a runtime's isolation, or a shard as process 1.
"""

import argparse
import ast
import contextlib
import json
import os
import platform
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np

import embank
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.loopback import free_port
from tests.harness.needs import REPOSITORY

USER = 10001
BASE = "localhost/stand-in"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
PIP_SETTINGS = ("index-url", "find-links", "trusted-host", "proxy", "timeout", "default-timeout")
COMPILE_FOR_A_GPU = """
from cupy.cuda import nvrtc
nvrtc.compileProgram(nvrtc.createProgram("__global__ void f() {}", "f.cu", [], []), [])
"""


def output(*command):
    return subprocess.check_output(list(map(str, command)), text=True).strip()


class Buildah:
    """Keeps its images in a folder of its own, as plain copies, which need no overlay mounts."""

    def __init__(self, folder):
        self._command = ["buildah", f"--root={folder}/images", f"--runroot={folder}/run"]
        self._command.append("--storage-driver=vfs")

    def __call__(self, *arguments):
        return output(*self._command, *arguments)

    def build(self, target, folders):
        """The `Container` of a target, or of the default one. The build may read `folders`."""
        image = f"localhost/embank-{target or 'default'}"
        flags = [f"--file={REPOSITORY}/deploy/Dockerfile", f"--build-arg=PYTHON={BASE}"]
        flags += [f"--ignorefile={REPOSITORY}/deploy/Dockerfile.dockerignore", f"--tag={image}"]
        flags += [f"--volume={folder}:{folder}:ro" for folder in folders]
        flags += [f"--target={target}"] if target else []
        build = [*self._command, "build", "--isolation=chroot", "--pull-never", *flags, REPOSITORY]
        subprocess.run(build, check=True)
        return Container(self, image)

    def run_command(self, container, *flags):
        return [*self._command, "run", "--isolation=chroot", *flags, container, "--"]


class Container:
    """An image's files, which outlast each command. Commands run as the image's user."""

    def __init__(self, buildah, image):
        self._buildah = buildah
        self._name = buildah("from", "--pull-never", image)
        self.root = Path(buildah("mount", self._name))
        config = json.loads(buildah("inspect", "--type=image", image))["OCIv1"]["config"]
        self.entrypoint = config["Entrypoint"]

    def command(self, **variables):
        flags = [f"--env={name}={value}" for name, value in variables.items()]
        return self._buildah.run_command(self._name, *flags)

    def output(self, *command, **variables):
        return output(*self.command(**variables), *command)

    @contextlib.contextmanager
    def shard(self, address, ending=signal.SIGTERM):
        """Runs the entry point meanwhile, and then sends it the signal `ending`."""
        # A signal must reach the shard and not buildah, so a shell says which process that is.
        command = [*self.command(), "sh", "-c", 'echo $$; exec "$@"', "sh", *self.entrypoint]
        command += [f"--listen={address}", "--metrics-listen=127.0.0.1:0", "--data-dir=/data/shard"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes) as process:
            pid = int(process.stdout.readline())
            try:
                yield
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, ending)
        assert ending == signal.SIGKILL or process.returncode == 0, "the shard did not stop cleanly"


def install_debian(folder):
    """This machine's release of Debian, from the mirror that apt uses."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Origin: Debian"]
    mirrors = output(*query, f"Codename: {release}").split()
    if not mirrors:
        sys.exit(f"apt knows no Debian mirror for {release}; run `apt-get update`")
    packages = "--include=python3,python3-venv,ca-certificates"
    command = ["debootstrap", "--variant=minbase", packages, release, folder, mirrors[0]]
    subprocess.run(command, check=True)


def pip_settings():
    """Where this machine's pip finds packages, and under "cert" which authorities it trusts."""
    listed = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    values = dict(line.split("=", 1) for line in listed)
    return {
        name: ast.literal_eval(values[f"{section}.{name}"])
        for section in ("global", "install", ":env:")  # The last one wins.
        for name in (*PIP_SETTINGS, "cert")
        if f"{section}.{name}" in values
    }


def make_base(buildah, debian, settings, torch):
    """Like Python's own images, it has `python` and `pip` in /usr/local/bin."""
    container = buildah("from", "scratch")
    buildah("add", "--quiet", container, debian, "/")
    buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
    output(*buildah.run_command(container), "python3", "-m", "venv", "/usr/local")

    root = Path(buildah("mount", container))
    if authorities := settings.get("cert") or ssl.get_default_verify_paths().cafile:
        shutil.copyfile(authorities, f"{root}{CERTIFICATES}")
    (root / "etc/pip-constraints.txt").write_text(f"torch=={torch}\n" if torch else "")
    inside = settings | {"cert": CERTIFICATES, "constraint": "/etc/pip-constraints.txt"}
    lines = [f"{name} = {' '.join(value.split())}\n" for name, value in inside.items()]
    (root / "etc/pip.conf").write_text("[global]\n" + "".join(lines))
    buildah("commit", "--quiet", "--rm", container, BASE)


def check_shard(container):
    """One client counts its pushes across a kill and a clean stop."""
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    address = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        with container.shard(address, signal.SIGKILL):
            client = stack.enter_context(embank.connect(address))
            table = client.create_table("counter", **COUNTER)
            table.push(IDS, ONES)
            print("Killing the shard, which buildah reports as an error.", flush=True)
        with container.shard(address):
            table.push(IDS, ONES)
        assert list(container.root.glob("data/shard/snapshot-*")), "the stop left no snapshot"
        with container.shard(address):
            table.push(IDS, ONES)
            np.testing.assert_array_equal(table.read(IDS), -3 * ONES)
            status = container.output("embank", "status", "--json", EMBANK_ADDRESSES=address)
            client.close()

    assert [shard["version"] for shard in json.loads(status)["shards"]] == [version]
    assert container.output("embank", "--version") == f"embank {version}"
    for folder in ("data/shard", "tmp/.cache/embank"):
        owners = {path.stat().st_uid for path in (container.root / folder).rglob("*")}
        assert owners == {USER}, f"the files in /{folder} belong to {owners}"


def check_trainer(trainer, shards):
    """Two ranks of the image's own program learn on a shard of the default image."""
    address = f"127.0.0.1:{free_port()}"
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with shards.shard(address):
        variables = {"EMBANK_ADDRESSES": address, "GLOO_SOCKET_IFNAME": "lo"}
        printed = trainer.output(*trainer.entrypoint, *flags, "/app/train.py", **variables)
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", printed)]
    assert len(losses) == 2, printed
    assert max(losses) < 0.35, printed  # Half the loss of guessing.


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="*", help="beside the default one: cuda, trainer")
    parser.add_argument("--torch", help="the version of PyTorch for the trainer's image")
    parser.add_argument("--debian", type=Path, help="keep Debian here, for the next run to reuse")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - {"cuda", "trainer"}:
        parser.error(f"there is no target {min(unknown)}; choose cuda or trainer")
    if os.geteuid() or not all(map(shutil.which, ("buildah", "debootstrap"))):
        parser.error("this needs root, buildah and debootstrap")
    return arguments


def main():
    arguments = parse_arguments()
    settings = pip_settings()
    wheels = [link for link in settings.get("find-links", "").split() if os.path.isdir(link)]
    with tempfile.TemporaryDirectory() as folder:
        debian = (arguments.debian or Path(folder, "debian")).resolve()
        # debootstrap removes its own folder when it has finished.
        if not (debian / "usr/bin/python3").exists() or (debian / "debootstrap").exists():
            install_debian(debian)
        buildah = Buildah(folder)
        make_base(buildah, debian, settings, arguments.torch)

        shards = buildah.build(None, wheels)
        check_shard(shards)
        if "cuda" in arguments.targets:
            buildah.build("cuda", wheels).output("python", "-c", COMPILE_FOR_A_GPU)
        if "trainer" in arguments.targets:
            check_trainer(buildah.build("trainer", wheels), shards)
    print("Built and checked:", ", ".join(["the default target", *arguments.targets]))


if __name__ == "__main__":
    main()
