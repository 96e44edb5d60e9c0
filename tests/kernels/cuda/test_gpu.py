"""What only the CUDA device does: streams, copies and its errors. Run with `--device cuda`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank_kernels as kernels
from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOAT16, FLOAT32
from embank_kernels.errors import InvalidArgument, ResourceExhausted
from embank_kernels.optim import SGD
from embank_kernels.optim.optimizer import trace
from embank_kernels.types import Term
from tests.kernels.cuda.spying import spy
from tests.kernels.device_cases import assert_same, uploaded_groups

ROWS = np.arange(32, dtype=np.float32).reshape(8, 4)


@pytest.fixture(autouse=True)
def cupy(device):
    if device.name == "cpu":
        pytest.skip("needs --device cuda; test_emulated.py runs it without a GPU")
    return device.xp


def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(
        InvalidArgument, match="device is cuda:99, but this process sees only cuda:0"
    ):
        open_device("cuda:99")


def test_a_gpu_too_full_to_start_on_is_refused(cupy, monkeypatch):
    from embank_kernels.cuda.device import CudaDevice

    def full(_):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(cupy.cuda, "Device", full)
    with pytest.raises(ResourceExhausted, match="cuda:0 has no memory left"):
        CudaDevice(0)


def test_arrays_on_the_host_and_the_gpu_do_not_mix(cupy):
    with pytest.raises(InvalidArgument, match="the arrays are on cpu and cuda:0"):
        kernels.embedding_bag(cupy.asarray(ROWS), np.array([[0]]))


def test_a_second_gpu_is_used_without_becoming_current(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    second = open_device("cuda:1")
    rows, positions = second.upload([ROWS, np.array([5])])
    gathered = second.gather(rows, positions)
    assert (gathered.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert_same(second.download([gathered])[0], ROWS[5:6])
    with pytest.raises(InvalidArgument, match=r"within `with cupy.cuda.Device\(1\)`"):
        kernels.embedding_bag(rows, [[0]])
    with pytest.raises(InvalidArgument, match="the arrays are on cuda:0 and cuda:1"):
        kernels.embedding_bag(rows, cupy.asarray([[0]]))


def test_running_out_of_memory_is_an_error_that_the_device_survives(device, cupy):
    too_many = device.total_memory()
    storage = device.allocate(ROWS.shape, FLOAT32)
    device.scatter(storage, *device.upload([np.arange(8), ROWS]))
    with pytest.raises(ResourceExhausted, match="cuda:0 has no memory left"):
        device.allocate((too_many, 4), FLOAT32)
    with pytest.raises(ResourceExhausted, match="cuda:0 has no memory left"):
        device.grow(storage, too_many)
    with pytest.raises(ResourceExhausted, match="cuda:0 has no memory left"), device.call():
        cupy.empty(too_many, FLOAT32)
    assert_same(kernels.embedding_bag(storage, [[3]]).get(), ROWS[3:4])


def test_a_call_copies_once_each_way_on_a_stream_of_its_own(device, cupy, monkeypatch):
    runtime = cupy.cuda.runtime
    copies = spy(monkeypatch, runtime, "memcpyAsync")
    launches = spy(monkeypatch, cupy.cuda.driver, "launchKernel")
    with device.call():
        stream = cupy.cuda.get_current_stream().ptr
        pooled = device.pool_max(*device.upload([ROWS, np.arange(8), np.array([0, 8])]))
        assert_same(device.download(pooled)[0], ROWS[7:])
    directions = [copy[3] for copy in copies]
    assert directions.count(runtime.memcpyHostToDevice) == 1
    assert directions.count(runtime.memcpyDeviceToHost) == 1
    assert {copy[4] for copy in copies} | {launch[8] for launch in launches} == {stream} != {0}
    assert cupy.cuda.get_current_stream().ptr == 0


def test_calls_at_one_time_have_different_streams(device, cupy):
    def stream_of_a_call():
        with device.call():
            return cupy.cuda.get_current_stream().ptr

    with device.call(), ThreadPoolExecutor(1) as other:
        assert other.submit(stream_of_a_call).result() != stream_of_a_call()
        assert stream_of_a_call() == cupy.cuda.get_current_stream().ptr


def test_outside_a_call_kernels_run_on_the_current_stream(cupy, monkeypatch):
    launches = spy(monkeypatch, cupy.cuda.driver, "launchKernel")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert_same(kernels.embedding_bag(cupy.asarray(ROWS), [[1, 3]]).get(), ROWS[2:3])
    assert [launch[8] for launch in launches] == [stream.ptr]


def test_copies_too_large_to_stage_arrive_whole(device):
    arrays = [np.arange(9 << 20), None, ROWS[:, ::2], np.empty(0)]
    with device.call():
        back = device.download(device.upload(arrays))
    assert back[1] is None
    assert all(np.array_equal(back[number], arrays[number]) for number in (0, 2, 3))


def test_skipped_rows_can_be_counted_before_the_call_ends(device):
    rule = trace(SGD(lr=1e30))
    update = device.compile_update(rule.program, [FLOAT32] * 2, 4)
    term = Term(np.arange(8), np.arange(9), np.where(ROWS < 10, np.float32(1e30), 0))
    with device.call():
        groups = uploaded_groups(device, term)
        weight, *fields = device.upload([ROWS, *term])
        scalars = rule.scalars(rule.hyperparameters)
        assert int(update([weight], scalars, groups.ids, groups, Term(*fields))) == 3


def test_rows_beyond_four_billion_elements_are_reached(device):
    if device.total_memory() < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    count, rule = 2**26 + 8, trace(SGD(lr=1.0))
    storage = device.allocate((count, 64), FLOAT16)
    term = Term(np.array([count - 1]), np.array([0, 1]), np.full((1, 64), -3, np.float32))
    there, groups = Term(*device.upload(term)), uploaded_groups(device, term)
    device.scatter(storage, there.ids, device.cast(there.values, FLOAT16))
    update = device.compile_update(rule.program, [FLOAT16, FLOAT32], 64)
    update(
        [storage],
        rule.scalars(rule.hyperparameters),
        there.ids,
        groups,
        there._replace(values=-there.values),
    )
    assert device.pool(storage, there.ids, there.offsets).tolist() == [[-6] * 64]
    assert device.gather(storage, there.ids).tolist() == storage[-1:].tolist() == [[-6] * 64]
