"""A table of int8 on a GPU shard, against one on a CPU shard. Run with `--device cuda`."""

import numpy as np
import pytest

import embank
from tests.kernels.device_cases import assert_same


def results(device):
    rng = np.random.default_rng(0)
    values, ids = rng.standard_normal((40, 64)), rng.integers(0, 50, (6, 9))
    with embank.LocalCluster(device=device) as cluster, embank.connect(cluster.addresses) as client:
        table = client.create_table("t", dim=64, optimizer=None, dtype="int8")
        table.write(np.arange(40), values)
        table.delete([3])
        weighted = table.embedding_bag(ids, mode="sum", per_sample_weights=values[:6, :9])
        return [
            table.read(ids),
            *(table.embedding_bag(ids, mode=mode).values for mode in ("sum", "mean", "max")),
            weighted.values,
            *table.top_k(values[:3], 4),
            *next(table.scan()),
            table.attention_bag(values[:6], ids).values,
        ]


def test_a_gpu_gives_the_bits_of_the_cpu(device_name):
    if device_name == "cpu":
        pytest.skip("needs --device cuda; test_emulated.py runs it without a GPU")
    *exact, (attended, expected) = zip(results(device_name), results("cpu"), strict=True)
    for pair in exact:
        assert_same(*pair)
    np.testing.assert_allclose(attended, expected, atol=1e-4)
