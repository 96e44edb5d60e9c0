"""How long compiled kernels stay in memory."""

import dataclasses
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from embank_kernels import optim
from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.dtypes import FLOAT32, INT64
from embank_kernels.jit import compile
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import Node, Op

MANY = 20  # More than are kept of the kernels that nothing refers to.


def constant_kernels():
    @compile.held_kernel
    def constant(k, number):
        k.finish(number)

    return constant


def engine_of(kernel):
    return kernel.__self__[2]


@compile.kernel
def call_first(k):
    k.finish(k.call(k.array(INT64)[0]))


def test_code_is_freed_once_nothing_holds_its_address():
    constant = constant_kernels()
    table = kernel_table([constant(-1)])
    held, dropped = engine_of(constant(-1)), engine_of(constant(-2))
    assert [constant(number)() for number in range(MANY)] == list(range(MANY))
    assert dropped.closed
    assert call_first()(table) == -1
    assert engine_of(constant(-1)) is held
    del table
    constant.cache_clear()
    assert held.closed


def test_dropping_and_finding_kernels_do_not_wait_for_a_compilation():
    started, may_end = threading.Event(), threading.Event()

    @compile.kernel
    def slow(k):
        started.set()
        assert may_end.wait(60)

    constant = constant_kernels()
    held, dropped = constant(1), engine_of(constant(2))
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(slow)
        assert started.wait(60)
        constant.cache_clear()
        assert constant(1) is held
        may_end.set()
        compiling.result()
    assert dropped.closed


def test_threads_compile_one_at_a_time_and_each_kernel_once():
    building, seen = [], []
    together = threading.Barrier(6)

    @compile.kernel
    def watched(k, number):
        building.append(number)
        time.sleep(0.01)  # Without a lock, another thread would start building meanwhile.
        seen.append(list(building))
        building.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: (together.wait(60), watched(number % 3)), range(6)))
    assert sorted(seen) == [[0], [1], [2]]


def test_a_device_forgets_the_rules_that_no_table_has(device):
    program = trace(optim.SGD()).program

    def compiled(number):
        """Programs that differ in an unused node: all have one source, so only one compiles."""
        other = dataclasses.replace(program, nodes=(*program.nodes, Node(Op.CONSTANT, (), number)))
        return device.compile_update(other, (FLOAT32, FLOAT32), 4), weakref.ref(other)

    _held, in_use = compiled(-1)
    dropped = [compiled(number)[1] for number in np.arange(MANY) + 0.5]
    gc.collect()
    assert in_use() is not None
    assert sum(reference() is not None for reference in dropped) <= 8
