"""Converted models on several ranks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import embank
from embank.torch import convert
from tests.client.torch.conversion import ranks
from tests.client.torch.conversion.towers import LR, SGD, Towers, assert_same, batches, loss_of
from tests.client.torch.launching import run_ranks


@pytest.fixture(scope="module")
def results(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(ranks, cluster, folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(ranks.RANKS)]


@pytest.mark.parametrize("way", [*ranks.WAYS, "ZeRO, resumed"])
def test_two_ranks_train_as_under_plain_ddp(way, results, client):
    for own in results:
        (seen, state), (expected, expected_state) = own[way]
        is_sketched = way == "sketched"
        assert_close(seen, expected, **{"rtol": 0.04, "atol": 0} if is_sketched else {})
        assert_close(state, expected_state, **{"rtol": 0, "atol": 2e-4} if is_sketched else {})


def test_before_a_process_group_the_ranks_come_from_the_environment(cluster, client, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    models = [Towers(), Towers()]
    for model in models:
        model.head.requires_grad_(False).load_state_dict(models[0].head.state_dict())
    plain = copy.deepcopy(models[0])

    def train(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        for ids in data:
            optimizer.zero_grad()
            loss_of(model, ids).backward()
            optimizer.step()

    def run(rank):
        with embank.connect(cluster.addresses, rank=rank) as own:
            convert(models[rank], own, optimizer=SGD)
            assert models[rank].items.table.info().update == embank.Sync(2)
            train(models[rank], [ids.chunk(2)[rank] for ids in batches()])

    with ThreadPoolExecutor() as threads:
        list(threads.map(run, [1, 0]))
    train(plain, batches())
    with pytest.raises(embank.InvalidArgument, match=r"\$RANK"):  # noqa: SIM117
        with embank.connect(cluster.addresses) as without_rank:
            convert(Towers(), without_rank, optimizer=SGD, if_exists="keep")
    assert_same(convert(copy.deepcopy(plain), client, optimizer=SGD, if_exists="keep"), plain)
