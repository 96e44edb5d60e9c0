"""One rank of a job whose ranks have uneven numbers of batches.

It trains each model twice, with tables under `embank.torch.join` and as plain PyTorch under
`ddp.join()`, and saves both results.
"""

import contextlib
import copy
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

import embank
import embank.torch as remote
from embank.torch.joining import join

RANKS, LR = 3, 0.1
STEPS = [(1, 4, 2), (3, 0, 3), (2, 2, 2)]  # For each epoch, each rank's.
CASES = {  # The options of the join, and the backward passes of a step.
    "by all ranks": ({}, 1),
    "by the active ranks": ({"divide_by_initial_world_size": False}, 1),
    "accumulating": ({}, 2),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.alone = nn.Embedding(20, 4)
        self.collected = nn.EmbeddingBag(20, 4, mode="sum")
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        if isinstance(self.collected, nn.EmbeddingBag):
            pooled = self.collected(ids)
        else:
            pooled = self.collected.concatenated({"bag": ids})
        return (self.head(self.alone(ids[:, 0]) + pooled) - 1).square().mean()


def moved(plain, client, name):
    model = copy.deepcopy(plain)
    options = {"optimizer": embank.optim.SGD(lr=LR), "update": embank.Sync(RANKS, timeout=120)}
    model.alone = remote.Embedding.from_torch(plain.alone, client, f"{name}/alone", **options)
    bag = remote.EmbeddingBag.from_torch(plain.collected, client, f"{name}/collected", **options)
    model.collected = remote.EmbeddingBagCollection({"bag": bag.table})
    dist.barrier()
    return model


class Counted(Joinable, JoinHook):
    """Another participant of a join, with an all-reduce of its own at the end of each step."""

    join_device, join_process_group = torch.device("cpu"), None

    def __init__(self):
        super().__init__()
        self.join_process_group, self.counts = dist.group.WORLD, []

    def join_hook(self, **options):
        return self

    def main_hook(self, active=0):
        dist.all_reduce(count := torch.tensor([active, 0]))
        self.counts.append(count[0].item())


def train(model, rank, joining, passes=1, epochs=STEPS, after_step=lambda: None):
    parallel = DistributedDataParallel(model)
    optimizers = [torch.optim.SGD(model.parameters(), lr=LR)]
    if not isinstance(model.alone, nn.Embedding):
        optimizers.append(remote.Optimizer(model))
    generator = torch.Generator().manual_seed(rank)
    for steps in epochs:
        with joining(parallel):
            for _ in range(steps[rank]):
                for later in reversed(range(passes)):
                    with parallel.no_sync() if later else contextlib.nullcontext():
                        parallel(torch.randint(20, (3, 2), generator=generator)).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                after_step()


def compare(client, rank, name, options, passes):
    torch.manual_seed(0)
    plain = Model()
    model = moved(plain, client, name.replace(" ", "_"))
    train(plain, rank, lambda parallel: parallel.join(**options), passes)
    train(model, rank, lambda parallel: join(parallel, **options), passes)
    dist.barrier()
    tables = {"alone": model.alone.table, "collected": model.collected.tables["bag"]}
    rows = {f"{key}.weight": torch.tensor(table.read(range(20))) for key, table in tables.items()}
    return model.state_dict() | rows, plain.state_dict()


def beside_another_joinable(client, rank):
    model, other = moved(Model(), client, "beside"), Counted()
    options = {"epochs": [(1, 3, 2)], "after_step": lambda: other.main_hook(1)}
    train(model, rank, lambda parallel: join(parallel, joinables=[other]), **options)
    assert other.counts == [3, 2, 1]


def misuse(client, rank):
    model = moved(Model(), client, "misused")
    with pytest.warns(UserWarning, match=r"misused/alone.*embank\.torch\.join") as said:
        train(model, rank, DistributedDataParallel.join, epochs=[(2, 2, 2)])
    assert len(said) == 1
    with pytest.raises(RuntimeError, match="exhausted"):
        train(model, rank, lambda parallel: join(parallel, throw_on_early_termination=True))
    train(model, rank, join)  # No rank has left, or this would wait.
    parallel = DistributedDataParallel(model)
    with pytest.raises(embank.InvalidArgument, match=r"call model\(\.\.\.\)"), join(parallel):
        parallel.forward(torch.zeros(1, 2, dtype=torch.long))
    dist.barrier()
    model.alone = remote.Embedding(
        client.create_table("two", dim=4, optimizer=embank.optim.SGD(), update=embank.Sync(2))
    )
    with pytest.raises(embank.InvalidArgument, match=r"Sync\(2\), but the model has 3 ranks"):
        join(DistributedDataParallel(model)).__enter__()


def main(addresses, folder, rank):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    with embank.connect(addresses, rank=rank) as client, warnings.catch_warnings(record=True) as w:
        results = {name: compare(client, rank, name, *case) for name, case in CASES.items()}
        assert not [warning for warning in w if "join" in str(warning.message)]
        beside_another_joinable(client, rank)
        misuse(client, rank)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
