"""Calling a compiled kernel from Python."""

import ctypes
import gc
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embank_kernels.dtypes import FLOAT64, INT64
from embank_kernels.jit import entry
from embank_kernels.jit.compile import kernel, linear_kernel
from tests.harness.waiting import eventually


@pytest.fixture(autouse=True, params=["built-in", "ctypes"])
def way(request, monkeypatch):
    """An extra field in the expected layout of NumPy's arrays forces the fallback to ctypes."""
    if request.param == "ctypes":
        head, *rest = entry._ArrayFields._fields_
        fields = {"_fields_": [head, ("new", ctypes.c_void_p), *rest]}
        monkeypatch.setattr(entry, "_ArrayFields", type("Shifted", (ctypes.Structure,), fields))
    entry.knows_array_layout.cache_clear()
    scale.cache_clear()
    yield request.param
    entry.knows_array_layout.cache_clear()


@kernel
def scale(k):
    source, target = k.array(FLOAT64, "any"), k.array(FLOAT64)
    factor, result = k.real(), k.integer()
    target[0] = source[0] * factor
    k.finish(result)


def test_the_built_in_function_is_used_only_where_the_layout_is_known(way):
    assert inspect.isbuiltin(scale()) == (way == "built-in")


def test_one_kernel_calls_another_by_its_address():
    @kernel
    def relay(k):
        address, array = k.integer(), k.array(FLOAT64)
        k.finish(k.call(address, array, array, 0, 7))

    array = np.ones(1)
    assert relay()(entry.entry_point(scale()), array) == 7
    assert array[0] == 0


@pytest.mark.parametrize(
    ("given", "returned"), [(-5, -5), (np.int32(7), 7), (True, 1), (2**64 - 1, -1)]
)
def test_numbers_and_arrays_arrive(given, returned):
    source, target = np.arange(6.0)[::-2], pickle.loads(pickle.dumps(np.zeros(1)))
    assert scale()(source, target, 3, given) == returned
    assert target[0] == 15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones(1), np.ones(1), 1.0), "takes 4 arguments, not 3"),
        (([1.0], np.ones(1), 1.0, 0), "argument 0 .* float64"),
        ((np.ones(1), None, 1.0, 0), "argument 1 .* float64"),
        ((np.ones(1), np.float64(1), 1.0, 0), "argument 1 .* float64"),
        ((np.ones(1, ">f8"), np.ones(1), 1.0, 0), "argument 0 .* float64"),
        ((np.ones(1), np.ones(1, np.float32), 1.0, 0), "argument 1 .* float64"),
        ((np.ones(1), np.ones(4)[::2], 1.0, 0), "argument 1 .* C array"),
        ((np.ones(1), np.ones(1), "1", 0), "real number"),
        ((np.ones(1), np.ones(1), 1.0, 0.5), "integer"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_kernel_runs(arguments, message):
    with pytest.raises(TypeError, match=message):
        scale()(*arguments)


def test_a_kernel_outlives_its_cache_and_keeps_no_argument():
    function, array = scale(), np.ones(1)
    scale.cache_clear()
    gc.collect()
    references = sys.getrefcount(array), sys.getrefcount(FLOAT64)
    for _ in range(10):
        function(array, array, 2.0, 0)
    assert array[0] == 1024
    assert (sys.getrefcount(array), sys.getrefcount(FLOAT64)) == references


def test_other_threads_run_during_a_kernel():
    @kernel
    def wait(k):
        flag, turns = k.array(INT64), k.array(INT64)
        for _ in k.repeat_while(lambda: flag[0].equals(0) & (turns[0] < 2**34)):
            turns[0] += 1
        k.finish(flag[0])

    flag, turns = np.zeros(1, INT64), np.zeros(1, INT64)
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(wait(), flag, turns)
        eventually(lambda: turns[0], "the kernel to start")
        flag[0] = 1
    assert seen.result() == 1


@pytest.mark.parametrize(("length", "keeps_the_gil"), [(100, True), (1 << 20, False)])
def test_a_linear_kernel_keeps_the_gil_for_short_arrays_only(length, keeps_the_gil):
    @linear_kernel
    def holds_the_gil(k):
        _, _, check = k.array(INT64), k.array(INT64), k.integer()
        k.finish(k.call(check) & 1)

    check = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.c_void_p).value
    assert holds_the_gil()(np.empty(length, INT64), np.empty((), INT64), check) == keeps_the_gil
