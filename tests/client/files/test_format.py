"""The folder version_1 was written once, and is never written again: every embank must open it."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash

import embank

VERSION_1 = Path(__file__).with_name("version_1")
START = np.array([[0.5, -1.0], [2.0, 0.25], [-0.125, 4.0]], np.float32)
GRADIENT = np.array([[1.0, -2.0], [0.5, 0.25], [-3.0, 1.5]], np.float32)


def after_steps(optimizer, gradients, lr_after_first=None):
    weight = torch.tensor(START, requires_grad=True)
    local = optimizer([weight], lr=0.125)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient)
        local.step()
        local.param_groups[0]["lr"] = lr_after_first or 0.125
    return weight.detach()


def test_version_1_loads_and_trains_on_as_pytorch_does(small):
    """Each of its three began at START, with lr=0.125, and had one push of GRADIENT."""
    assert small.load(VERSION_1) == b"step 1"
    items, users, dense = small.table("items"), small.table("a/users"), small.parameter("dense")
    ids = [-(2**63), 7, 2**63 - 1]
    items.push([0, 1, 2], GRADIENT)
    users.push(ids, GRADIENT)
    dense.push(-GRADIENT)
    np.testing.assert_allclose(
        items.read([0, 1, 2]), after_steps(torch.optim.Rprop, [GRADIENT] * 2), rtol=1e-6
    )
    served = after_steps(torch.optim.Adagrad, [GRADIENT] * 2).bfloat16().float()
    np.testing.assert_array_equal(users.read(ids).astype(np.float32), served)
    np.testing.assert_allclose(
        dense.read(), after_steps(torch.optim.Adam, [GRADIENT, -GRADIENT], 0.5), atol=1e-6
    )
    assert users.info().update == embank.Async(max_staleness=3)


def test_a_checkpoint_reads_with_json_and_safetensors_alone(client, tmp_path):
    table = client.create_table("t", rows=3, dim=2, optimizer=embank.optim.Adam(), dtype="float16")
    table.write([0, 1, 2], START + 1e-4, state={"exp_avg": GRADIENT})
    client.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.embank.json").read_text())
    assert manifest["version"] == 1
    weight, average = np.zeros((2, 3, 2), np.float32)
    for chunk in manifest["tables"][0]["chunks"]:
        path = tmp_path / chunk["name"]
        assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == chunk["xxh3_64"]
        tensors = safetensors.torch.load_file(path)
        ids = tensors["ids"].numpy()
        weight[ids], average[ids] = tensors["weight"].numpy(), tensors["slot.exp_avg"].numpy()
    np.testing.assert_array_equal(weight, START + 1e-4)
    np.testing.assert_array_equal(average, GRADIENT)
