"""Trainers in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.testing import assert_close

from tests.client.torch import ddp_trainer
from tests.client.torch.tables import rows_of


def test_two_ranks_train_as_one_model_on_the_joined_batch(cluster, client, tmp_path):
    script = Path(ddp_trainer.__file__)
    command = [sys.executable, script, ",".join(cluster.addresses), tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    model, batches = ddp_trainer.model_and_batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=ddp_trainer.LR)
    for passes in batches:
        optimizer.zero_grad()
        for ids in passes:
            ddp_trainer.loss(model, ids.flatten(0, 1)).backward()
        optimizer.step()
    assert_close(rows_of(client.table("items")), model[0].weight.detach())
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt", weights_only=True), model[1].state_dict())
