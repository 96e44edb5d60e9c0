"""Runs `cases.py` in a process of its own: JAX starts threads, and other tests fork."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.harness.needs import REPOSITORY, need


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=REPOSITORY,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_the_cases_pass(device_name):
    if not importlib.util.find_spec("jax"):
        need("JAX")
    cases = Path(__file__).with_name("cases.py")
    result = python(
        *("-m", "pytest", "-q", "--tb=short", "--device", device_name, cases),
        JAX_PLATFORMS="cpu",
        XLA_FLAGS="--xla_force_host_platform_device_count=2",
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5000:]
    assert re.search(r"^\d+ passed in", result.stdout, re.MULTILINE)


def test_without_jax_embank_imports_and_the_error_names_the_extra():
    program = "import sys; sys.modules['jax'] = None; import embank; print('ok'); import embank.jax"
    result = python("-c", program)
    assert result.stdout == "ok\n"
    assert re.fullmatch(
        r"ImportError: .*pip install 'embank\[jax\]'", result.stderr.splitlines()[-1]
    )
