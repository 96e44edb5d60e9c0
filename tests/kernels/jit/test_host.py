"""Kernels for other processors than this machine's, as `$EMBANK_CPU` names them."""

import os
import platform
import subprocess
import sys

import llvmlite.binding as llvm
import numpy as np
import pytest

import embank
from embank_kernels.dtypes import FLOAT16, FLOAT32
from embank_kernels.errors import InvalidArgument
from embank_kernels.jit import compile, host

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")


@pytest.fixture
def name_cpu(monkeypatch):
    host.host()  # Cached now, so that $EMBANK_CPU does not reach this process's kernels.

    def name_cpu(name):
        monkeypatch.setenv("EMBANK_CPU", name)
        return host.host.__wrapped__()

    return name_cpu


@pytest.fixture
def convert(name_cpu, monkeypatch):
    """Converts an array between float types, by a kernel for a processor without F16C."""
    old = name_cpu("x86-64-v2")
    monkeypatch.setattr(compile, "host", lambda: old)

    @compile.kernel
    def copy(k, source_type, target_type):
        source, target, count = k.array(source_type), k.array(target_type), k.integer()
        for index, lanes in k.blocks(count, 16):
            target[index] = source.load(index, lanes)

    def convert(array, dtype):
        out = np.empty(len(array), dtype)
        copy(array.dtype, dtype)(array, out, len(array))
        return out

    return convert


def assert_same_bits(got, expected):
    """Any NaN matches any other."""
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(got), is_nan)
    assert got[~is_nan].tobytes() == expected[~is_nan].tobytes()


def test_without_f16c_every_float16_is_read_exactly(convert):
    halves = np.arange(2**16, dtype=np.uint16).view(FLOAT16)[:-1]
    assert_same_bits(convert(halves, FLOAT32), halves.astype(FLOAT32))


def test_without_f16c_float16_rounds_to_nearest_even(convert):
    # Every sign, exponent and kept fraction, with the dropped bits around each rounding point.
    dropped = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF], np.uint32)
    singles = ((np.arange(2**19, dtype=np.uint32) << 13)[:, None] | dropped).ravel().view(FLOAT32)
    with np.errstate(all="ignore"):
        assert_same_bits(convert(singles[:-1], FLOAT16), singles[:-1].astype(FLOAT16))


@pytest.mark.parametrize("name", ["pentium-9", "X86-64-V3", "help", "+avx2", "häswell"])
def test_an_unknown_processor_is_refused(name_cpu, name):
    with pytest.raises(InvalidArgument, match=r"EMBANK_CPU is .*, but must be a processor that"):
        name_cpu(name)


@pytest.mark.parametrize(
    ("name", "feature"), [("x86-64-v4", "avx512f"), ("haswell", "fma"), ("x86-64-v3", "f16c")]
)
def test_a_processor_newer_than_the_machine_is_refused(name_cpu, monkeypatch, name, feature):
    features = llvm.get_host_cpu_features()
    features[feature] = False
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    with pytest.raises(InvalidArgument, match="has instructions that this machine's processor"):
        name_cpu(name)


def test_this_machine_may_be_named(name_cpu):
    assert name_cpu("native") == name_cpu("")


@pytest.mark.parametrize("name", ["generic", "pentium4", "x86-64", "nehalem"])
def test_old_processors_are_taken_to_lack_f16c(name_cpu, name):
    assert not name_cpu(name).converts_float16


def test_a_shard_does_not_start_for_an_unknown_processor():
    command = [sys.executable, "-m", "embank_server", "--listen=127.0.0.1:0"]
    command.append("--metrics-listen=127.0.0.1:0")
    environment = {**os.environ, "EMBANK_CPU": "pentium-9"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert ended.returncode > 0
    assert "EMBANK_CPU is 'pentium-9'" in ended.stderr
    assert "Traceback" not in ended.stderr


def trained(client, dtype):
    """Rows after first values, pooling, a rule that calls `pow`, and rounding."""
    rng = np.random.default_rng(0)
    table = client.create_table(dtype, dim=21, dtype=dtype, optimizer=embank.optim.Adam(lr=0.1))
    ids = rng.integers(0, 50, (1000, 2))
    for mode in ("mean", "max"):
        pooled = table.embedding_bag(ids, mode=mode)
        client.push(pooled.gradient(rng.normal(size=(1000, 21))))
    return table.read(np.arange(50))


def test_a_shard_for_the_oldest_processor_trains_to_the_same_bits(monkeypatch):
    host.host()  # Cached now, so that $EMBANK_CPU does not reach this process's kernels.
    rows = []
    for name in ("", "x86-64"):
        monkeypatch.setenv("EMBANK_CPU", name)
        with embank.LocalCluster(1) as local, embank.connect(local.addresses) as client:
            rows.append([trained(client, dtype).tobytes() for dtype in ("float16", "bfloat16")])
    assert rows[0] == rows[1]
