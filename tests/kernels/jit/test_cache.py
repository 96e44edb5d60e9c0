"""Compiled CPU kernels on disk: shared between processes, and never needed."""

import os
import subprocess
import sys

import numpy as np
import pytest

from embank_kernels.dtypes import FLOAT64
from embank_kernels.jit import cache, compile

SCRIPT = """
import sys
import numpy as np
from embank_kernels import expr
from embank_kernels.jit import compile
if "cached" in sys.argv:
    del compile._compile
a = np.arange(3.0)
expr.evaluate(expr.lazy(a).assign(expr.lazy(a) * 2 + 1))
print(a.tolist())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    multiply(1)  # A process's first kernel brings along the code that calls them all.
    monkeypatch.setenv("EMBANK_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


@pytest.fixture
def compilations(folder, monkeypatch):
    calls, original = [], compile._compile
    monkeypatch.setattr(compile, "_compile", lambda *args: (calls.append(1), original(*args))[1])
    return calls


def multiply(factor):
    """1 times `factor`, by a kernel that this process has not kept in memory."""

    @compile.kernel
    def build(k):
        array = k.array(FLOAT64)
        array[0] = array[0] * factor

    array = np.ones(1)
    build()(array)
    return array[0]


def test_a_kernel_is_compiled_once_for_each_content(folder, compilations):
    assert [multiply(factor) for factor in (2, 3, 2, 3)] == [2, 3, 2, 3]
    assert len(compilations) == len(list(folder.iterdir())) == 2


def test_racing_processes_leave_whole_files_that_the_next_one_loads(folder):
    command = [sys.executable, "-c", SCRIPT]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [racer.communicate()[0] for racer in racers] == ["[1.0, 3.0, 5.0]\n"] * 4
    assert len(list(folder.iterdir())) == 2  # The kernel, and the code that calls it.
    assert subprocess.check_output([*command, "cached"], text=True) == "[1.0, 3.0, 5.0]\n"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"\xff" * 9 + data[108:]],
    ids=["empty", "cut", "changed"],
)
def test_a_corrupt_file_is_compiled_again_and_replaced(folder, compilations, damage):
    multiply(2)
    (file,) = folder.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [multiply(2), multiply(2)] == [2, 2]
    assert len(compilations) == 2


def test_a_file_under_another_kernels_name_is_not_run(folder):
    cache.store("one", b"code")
    (folder / "one").rename(folder / "other")
    assert cache.load("other") is None


def test_a_folder_that_cannot_be_made_only_costs_time(folder, compilations):
    folder.write_text("a file in the way")
    assert [multiply(2), multiply(2)] == [2, 2]
    assert len(compilations) == 2


@pytest.mark.skipif(os.getuid() == 0, reason="root writes to any folder")
def test_a_read_only_folder_is_read_and_new_kernels_still_run(folder, compilations):
    multiply(2)
    folder.chmod(0o500)
    assert [multiply(2), multiply(3)] == [2, 3]
    assert (len(compilations), len(list(folder.iterdir()))) == (2, 1)


def test_a_failed_write_leaves_no_file(folder, monkeypatch):
    def full(*args):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert multiply(2) == 2
    assert not list(folder.iterdir())


def test_a_folder_that_anyone_may_write_is_not_trusted(folder, compilations):
    multiply(2)
    folder.chmod(0o777)
    assert multiply(2) == 2
    assert len(compilations) == 2
