"""A trainer for torchrun: rows on the shards, and a dense layer under DistributedDataParallel.

It learns, from made-up bags, whether most of a bag's ids are odd.
"""

import torch
import torch.distributed as distributed

import embank
import embank.torch

ROWS, DIM, BAGS, BAG_SIZE, STEPS = 1000, 16, 512, 5, 60

distributed.init_process_group("gloo")
rank, trainers = distributed.get_rank(), distributed.get_world_size()
torch.manual_seed(rank)

# The addresses, the token and the rank come from the environment. A restarted shard is waited for.
with embank.connect(timeout=600) as client:
    table = client.create_table(
        "parity",
        rows=ROWS,
        dim=DIM,
        optimizer=embank.optim.Adagrad(lr=0.1),
        update=embank.Sync(trainers),
    )
    bags = embank.torch.EmbeddingBag(table, mode="sum")
    dense = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(DIM, 1))
    optimizers = embank.torch.Optimizer(bags), torch.optim.Adagrad(dense.parameters(), lr=0.1)
    for _ in range(STEPS):
        ids = torch.randint(ROWS, (BAGS, BAG_SIZE))
        labels = ((ids % 2).sum(dim=1) > BAG_SIZE // 2).float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(dense(bags(ids))[:, 0], labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print(f"rank {rank}: loss {loss.item():.4f}")

distributed.destroy_process_group()
