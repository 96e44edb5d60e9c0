"""Asking for a GPU that cannot be had is an error, never a quiet move to the CPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.harness.needs import need

WITHOUT_CUPY = "import sys; sys.modules['cupy'] = None\n"
OPEN = "from embank_kernels.backends import open_device; open_device('cuda:0')"


def failure_of(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=60
    )
    assert result.returncode
    return result.stderr


@pytest.fixture
def cupy_installed():
    if not importlib.util.find_spec("cupy"):
        need("CuPy")


def test_without_cupy_the_error_says_what_to_install():
    last_line = failure_of("-c", WITHOUT_CUPY + OPEN).splitlines()[-1]
    assert "Unavailable: cuda:0 needs CuPy" in last_line
    assert "embank[cuda]" in last_line


@pytest.mark.usefixtures("cupy_installed")
def test_without_a_driver_or_a_gpu_a_shard_does_not_start():
    addresses = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    output = failure_of("-m", "embank_server", "--device", "cuda:0", *addresses)
    assert "cuda:0 cannot be used (cudaError" in output
    assert "nvidia-smi" in output
    assert "Traceback" not in output
