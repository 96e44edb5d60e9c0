"""One rank of a job with its dense layer under DistributedDataParallel and a Sync table."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import embank
import embank.torch as remote

RANKS, LR = 2, 0.1


def model_and_batches():
    """The batches are shaped (steps, backward passes, ranks, bags, ids)."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(20, 4), nn.Linear(4, 1))
    return model, torch.randint(20, (10, 2, RANKS, 3, 2))


def loss(model, ids):
    return (model(ids) - 1).square().mean()


def main(addresses, folder, rank):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    model, batches = model_and_batches()
    with embank.connect(addresses, rank=rank) as client:
        options = {"optimizer": embank.optim.SGD(lr=LR), "update": embank.Sync(RANKS, timeout=120)}
        model[0] = remote.EmbeddingBag.from_torch(model[0], client, "items", **options)
        parallel = nn.parallel.DistributedDataParallel(model)
        optimizers = remote.Optimizer(parallel), torch.optim.SGD(parallel.parameters(), lr=LR)
        for first, second in batches:
            with parallel.no_sync():
                loss(parallel, first[rank]).backward()
            loss(parallel, second[rank]).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.save(model[1].state_dict(), folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
