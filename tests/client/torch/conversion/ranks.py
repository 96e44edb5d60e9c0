"""One rank of a job that trains a plain and a converted model under DDP, in several ways."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import embank
import embank.torch
from tests.client.torch.conversion.towers import LR, SGD, Towers, batches, loss_of

RANKS = 2


class Branching(Towers):
    def __init__(self):
        super().__init__()
        self.rare = nn.Embedding(20, 1)

    def forward(self, ids):
        output = super().forward(ids)
        return output + self.rare(ids[:, 0]) if dist.get_rank() else output


class Large(nn.Module):
    """Its table is too large for an exact norm."""

    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(1000, 32), nn.Linear(32, 1, bias=False)
        self.head.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.bag(ids * 50))


def clipped_steps(model, optimizer, data):
    for ids in data:
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def clipping(model, optimizer, data, join):
    yield from clipped_steps(model, optimizer, data)


def accumulation(model, optimizer, data, join):
    for first, second, third in zip(data[0::3], data[1::3], data[2::3], strict=True):
        optimizer.zero_grad(set_to_none=False)
        with model.no_sync():
            loss_of(model, first).backward()
        loss_of(model, second).backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        loss_of(model, third).backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


def uneven(model, optimizer, data, join):
    for epoch in range(2):
        with join(model):
            yield from clipped_steps(model, optimizer, data[: 2 if dist.get_rank() == epoch else 5])
    yield from clipped_steps(model, optimizer, data[:1])


def overflow(model, optimizer, data, join):
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    for number, ids in enumerate(data):
        optimizer.zero_grad()
        overflows = number == 2 and dist.get_rank() == 1
        # In one table of one rank.
        hook = model.module.tags.register_full_backward_pre_hook(
            lambda module, grads, by=torch.inf if overflows else 1: (grads[0] * by,)
        )
        scaler.scale(loss_of(model, ids)).backward()
        hook.remove()
        scaler.step(optimizer)
        scaler.update()
        yield scaler.get_scale()


# The model, DDP's options and the loop.
WAYS = {
    "clipping": (Towers, {}, clipping),
    "bucket views": (Towers, {"gradient_as_bucket_view": True}, accumulation),
    "accumulation": (Towers, {}, accumulation),
    "uneven inputs": (Towers, {}, uneven),
    "unused table": (Branching, {"find_unused_parameters": True}, clipping),
    "overflow": (Towers, {}, overflow),
    "sketched": (Large, {}, clipping),
}


def run(model, options, loop, join):
    parallel = DistributedDataParallel(model, **options)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=LR)
    data = [ids.chunk(RANKS)[dist.get_rank()] for ids in batches()]
    return list(loop(parallel, optimizer, data, join)), copy.deepcopy(model.state_dict())


def resumed_under_zero(client):
    """The rows after a resumed run, and after an unbroken one. The tables have one shape."""

    def start(name):
        torch.manual_seed(0)
        model = nn.ModuleList(nn.EmbeddingBag(20, 4) for _ in range(4))
        embank.torch.convert(model, client, optimizer=embank.optim.Adagrad(lr=LR), name=name)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adagrad, lr=LR)

    def train(model, optimizer):
        for ids in batches(2):
            optimizer.zero_grad()
            sum(loss_of(bag, ids) * (1 + number) for number, bag in enumerate(model)).backward()
            optimizer.step()
        return copy.deepcopy(model.state_dict())

    model, optimizer = start("unbroken")
    rows = train(model, optimizer)
    for rank in range(RANKS):
        optimizer.consolidate_state_dict(rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    expected = train(model, optimizer)
    model, optimizer = start("resumed")
    model.load_state_dict(rows)
    optimizer.load_state_dict(saved)
    return ([], train(model, optimizer)), ([], expected)


def check_refusals(client):
    model = embank.torch.convert(Towers(), client, optimizer=SGD, name="refusing")
    parallel = DistributedDataParallel(model)
    loss_of(parallel, batches()[0]).backward()
    with pytest.raises(embank.InvalidArgument, match="ClipByValue"):
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
    with pytest.raises(embank.InvalidArgument, match="norm_type=2"):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, torch.inf)
    with pytest.raises(embank.AlreadyExists):
        embank.torch.convert(Towers(), client, optimizer=SGD, name="0")


def main(addresses, folder, rank):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    results = {}
    # The client has no rank, and each rank's model starts with weights of its own.
    with embank.connect(addresses) as client:
        torch.manual_seed(rank)
        for number, (name, (kind, options, loop)) in enumerate(WAYS.items()):
            plain = kind()
            model = copy.deepcopy(plain)
            # The second way finds the trained tables of the first under its names.
            reuse = {"name": str(max(number - 1, 0)), "if_exists": "overwrite"}
            embank.torch.convert(model, client, optimizer=SGD, **reuse)
            expected = run(plain, options, loop, DistributedDataParallel.join)
            results[name] = run(model, options, loop, embank.torch.join), expected
            dist.barrier()
        results["ZeRO, resumed"] = resumed_under_zero(client)
        check_refusals(client)
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
