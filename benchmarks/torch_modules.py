"""A PyTorch step through `EmbeddingBagCollection` over loopback, beside TorchRec in process.

Both sides take the same `KeyedJaggedTensor`s, put the same linear head on the pooled rows, and
update the tables with Adagrad. The head gets a gradient but is not updated. The batches are made
once, so TorchRec keeps what it caches in them.
"""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch

import embank
import embank.torch
from benchmarks.command import Part, main
from benchmarks.embank_steps import WARM_STEPS, Step, create_tables, local_shards
from benchmarks.fbgemm_peer import NO_BOUNDS_CHECK
from benchmarks.timing import Comparison, Result, in_turns
from benchmarks.workloads import BATCHES, EPS, LR, WORKLOADS, Workload

with warnings.catch_warnings(action="ignore"):
    from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

_TARGETS = {"many": 1.1, "crowd": 1.5}


def collection(*names: str) -> Iterator[Result]:
    for name in names:
        workload = WORKLOADS[name]
        with local_shards() as (_, client):
            times = in_turns(
                {"ours": collection_step(client, workload), "peer": _torchrec(workload)}
            )
        work = f"PyTorch step, {name}, EmbeddingBagCollection"
        peer = "TorchRec's FusedEmbeddingBagCollection in process"
        yield Comparison(work, peer, times["ours"], times["peer"], _TARGETS[name])


def collection_step(client: embank.Client, workload: Workload) -> Step:
    tables = create_tables(client, workload, "Adagrad")
    module = embank.torch.EmbeddingBagCollection(dict(zip(keys_of(workload), tables, strict=True)))
    optimizer = embank.torch.Optimizer(module)
    step = checked_step(workload, module.concatenated, optimizer.step, "embank")
    for number in range(WARM_STEPS):
        step(number)
    return step


def _torchrec(workload: Workload) -> Step:
    configs = [
        EmbeddingBagConfig(workload.rows, workload.dim, name=key, feature_names=[key])
        for key in keys_of(workload)
    ]
    settings = {"lr": LR, "eps": EPS, "bounds_check_mode": NO_BOUNDS_CHECK}
    module = FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, settings)
    for table, key in enumerate(keys_of(workload)):
        module.embedding_bags[key].weight.data.copy_(torch.from_numpy(workload.first_rows(table)))
    # Its backward applies the update.
    return checked_step(workload, lambda batch: module(batch).values(), lambda: None, "TorchRec")


def keys_of(workload: Workload) -> list[str]:
    return [f"feature_{table}" for table in range(workload.tables)]


def checked_step(
    workload: Workload,
    pool: Callable[[KeyedJaggedTensor], torch.Tensor],
    update: Callable[[], object],
    who: str,
) -> Step:
    batches = [
        KeyedJaggedTensor(
            keys_of(workload),
            torch.tensor(batch.ids),
            lengths=torch.tensor(batch.lengths.ravel(), dtype=torch.int32),
        )
        for batch in workload.batches()
    ]
    # The loss is linear in the scores. With its factors and the head in 16ths, the tables'
    # gradients are known beforehand, and their sums are exact in any order.
    rng = np.random.default_rng(3)
    weights = rng.integers(-16, 17, workload.tables * workload.dim).astype(np.float32) / 16
    factors = rng.integers(-16, 17, (BATCHES, workload.bags)).astype(np.float32) / 16
    head = torch.nn.Linear(len(weights), 1)
    head.weight.data[0] = torch.from_numpy(weights)
    torch_factors = list(torch.from_numpy(factors))

    def step(number: int) -> torch.Tensor:
        head.zero_grad()
        pooled = pool(batches[number % BATCHES])
        torch.dot(head(pooled).view(-1), torch_factors[number % BATCHES]).backward()
        update()
        return pooled.detach()

    workload.check("Adagrad", step, who, [np.outer(batch, weights) for batch in factors])
    return step


PARTS = {"collection": Part(collection, tuple(_TARGETS))}

if __name__ == "__main__":
    main(PARTS, __doc__)
