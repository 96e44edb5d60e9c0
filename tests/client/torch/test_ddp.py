"""Trainers in processes of their own."""

import pytest
import torch
from torch.testing import assert_close

import embank
from embank.torch.joining import join
from tests.client.torch import ddp_trainer, uneven_trainer
from tests.client.torch.launching import run_ranks
from tests.client.torch.tables import rows_of


def test_two_ranks_train_as_one_model_on_the_joined_batch(cluster, client, tmp_path):
    run_ranks(ddp_trainer, cluster, tmp_path)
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


def test_uneven_ranks_train_as_under_pytorchs_join(cluster, client, tmp_path):
    run_ranks(uneven_trainer, cluster, tmp_path)
    for rank in range(uneven_trainer.RANKS):
        results = torch.load(tmp_path / f"{rank}.pt", weights_only=True)
        assert results.keys() == uneven_trainer.CASES.keys()
        for with_tables, plain in results.values():
            assert_close(with_tables, plain)


def test_join_takes_the_wrapped_model():
    with pytest.raises(embank.InvalidArgument, match="Linear, but join takes the Distributed"):
        join(torch.nn.Linear(1, 1)).__enter__()
