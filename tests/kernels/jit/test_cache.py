"""Compiled CPU kernels on disk: shared between processes, and never needed."""

import os
import subprocess
import sys

import numpy as np
import pytest

from embank_kernels.dtypes import FLOAT64, INT64
from embank_kernels.errors import Unavailable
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
    calls = []
    original = compile._compile

    def counted(*args):
        calls.append(1)
        return original(*args)

    monkeypatch.setattr(compile, "_compile", counted)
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
    def full(*args, **folders):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert multiply(2) == 2
    assert not list(folder.iterdir())


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777, 0o702], ids=oct)
def test_a_folder_that_others_may_write_is_not_used(folder, compilations, caplog, mode):
    multiply(2)
    folder.chmod(mode)
    assert [multiply(2), multiply(3)] == [2, 3]
    assert (len(compilations), len(list(folder.iterdir()))) == (3, 1)
    (warning,) = caplog.messages
    assert f"{folder} is not used, because its group or others may write" in warning


def give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file to another user")
    os.chown(path, 12345, -1, follow_symlinks=False)


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


def replace_by_a_pipe(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    "spoil",
    [lambda path: path.chmod(0o660), give_away, replace_by_a_link, replace_by_a_pipe],
    ids=["writable", "foreign", "link", "pipe"],
)
def test_a_file_that_others_could_have_written_is_replaced(folder, compilations, spoil):
    multiply(2)
    spoil(*folder.iterdir())
    assert [multiply(2), multiply(2)] == [2, 2]
    assert len(compilations) == 2


def test_another_users_folder_or_link_is_not_used(folder):
    cache.store("key", b"code")
    replace_by_a_link(folder)
    assert cache.load("key") == b"code"
    give_away(folder)
    assert cache.load("key") is None
    folder.unlink()
    folder.with_name("moved").rename(folder)
    give_away(folder)
    assert cache.load("key") is None


def test_a_folder_that_is_swapped_after_its_check_is_not_read(folder, monkeypatch):
    """As one who can write to its parent might."""
    cache.store("key", b"planted")
    planted = folder.rename(folder.with_name("planted"))
    cache.store("key", b"own")
    is_private = cache._is_private

    def swap_and_check(status):
        if planted.exists():
            folder.rename(folder.with_name("moved"))
            planted.rename(folder)
        return is_private(status)

    monkeypatch.setattr(cache, "_is_private", swap_and_check)
    assert cache.load("key") == b"own"


def test_new_folders_are_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("EMBANK_CACHE_DIR", "~/a/b")
    umask = os.umask(0o002)
    try:
        cache.store("key", b"code")
    finally:
        os.umask(umask)
    assert cache.load("key") == b"code"
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0] * 4


def test_the_files_unused_for_longest_make_room(folder, monkeypatch):
    keys = [digit * 64 for digit in "01234"]
    for second, key in enumerate([*keys[:4], "not-a-kernel"]):
        cache.store(key, bytes(1000))
        os.utime(folder / key, (second, second))
    os.utime(folder / keys[0], (100, 0))  # Read lately.
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    monkeypatch.setattr(cache, "_bytes_until_trim", 0)
    cache.store(keys[4], bytes(1000))
    assert sorted(os.listdir(folder)) == [keys[0], keys[3], keys[4], "not-a-kernel"]


@pytest.mark.parametrize(
    ("settings", "name"), [("_OPTIMISATION", "speed_level"), ("_CODE_GENERATION", "opt")]
)
def test_other_settings_of_llvm_miss_the_cache(compilations, monkeypatch, settings, name):
    multiply(2)
    monkeypatch.setitem(getattr(compile, settings), name, 1)
    assert multiply(2) == 2
    assert len(compilations) == 2


def test_code_that_calls_a_missing_function_never_runs(compilations):
    @compile.kernel
    def call_missing(k):
        k.declarations["declare i64 @no_such_function()"] = None
        k.finish(k.value("call i64 @no_such_function()", INT64))

    for _ in ("compiled", "from the cache"):
        with pytest.raises(Unavailable, match="calls no_such_function, which this process lacks"):
            call_missing()
    assert len(compilations) == 1
