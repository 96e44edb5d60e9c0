"""The device-independent tests, with the real CUDA sources and launch code run on the CPU."""

import os
import re
import subprocess
import sys

import pytest

from tests.harness.needs import REPOSITORY, need

SUITES = {
    "kernels": ["tests/kernels", "--ignore=tests/kernels/cuda"],
    "shards": [
        "tests/kernels/cuda/test_gpu.py",
        "tests/kernels/cuda/test_shard.py",
        "tests/kernels/cuda/test_int8_shard.py",
    ],
    "row cache": [
        "tests/server/disk/test_row_cache.py",
        "tests/client/tables/test_storage.py",
        *("-k", "host or (every_call and disk)"),
    ],
}


@pytest.fixture(scope="module", autouse=True)
def compiler(device_name):
    if device_name != "cpu":
        pytest.skip("the same tests are running on the GPU")
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    probe = b"#include <ucontext.h>\n_Float16 half;"
    try:
        subprocess.run(command, input=probe, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        need("a C++ compiler with _Float16 and ucontext.h, such as g++ 12, as c++ or $CXX")


@pytest.mark.timeout(1200)  # Of a whole suite. Each of its tests has the usual limit.
@pytest.mark.parametrize("suite", SUITES)
def test_the_suite_passes_under_emulation(suite):
    paths = [
        str(REPOSITORY / "tests/kernels/cuda/emulation"),
        *filter(None, [os.environ.get("PYTHONPATH")]),
    ]
    options = ["-q", "--tb=short", "--device", "cuda", "-p", "tests.kernels.cuda.on_device"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *SUITES[suite]],
        cwd=REPOSITORY,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5000:]
    assert re.search(r"\d+ passed", result.stdout)
