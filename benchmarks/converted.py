"""A step of a converted model beside one of embank's own modules, and converting a huge table.

Both sides update the tables with Adagrad, each on a shard of its own, over loopback.
"""

import itertools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import nn

import embank
import embank.torch
from benchmarks.command import Part, main
from benchmarks.embank_steps import WARM_STEPS, Step, local_shards
from benchmarks.memory import peak_resident
from benchmarks.timing import Figure, Result, in_turns, times_as_long
from benchmarks.torch_modules import checked_step, collection_step, keys_of
from benchmarks.workloads import EPS, LR, WORKLOADS, Workload

with warnings.catch_warnings(action="ignore"):
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

_RULE = embank.optim.Adagrad(lr=LR, eps=EPS)
_FIELDS = 26
_ROWS = 100_000
_DIM = 32
_BATCH = 2048


def collection(*names: str) -> Iterator[Result]:
    for name in names:
        workload = WORKLOADS[name]
        with local_shards() as (_, own), local_shards() as (_, other):
            steps = {
                "base": collection_step(own, workload),
                "plain": _converted_collection(other, workload, "plain", clips=False),
                "clipped": _converted_collection(other, workload, "clipped", clips=True),
            }
            times = in_turns(steps)
        work = f"{name}: TorchRec's collection converted, against EmbeddingBagCollection"
        yield times_as_long(work, times["plain"], times["base"])
        yield times_as_long("the same with clip_grad_norm_", times["clipped"], times["base"])


def _converted_collection(
    client: embank.Client, workload: Workload, name: str, clips: bool
) -> Step:
    keys = keys_of(workload)
    module = EmbeddingBagCollection(
        [EmbeddingBagConfig(workload.rows, workload.dim, key, feature_names=[key]) for key in keys]
    )
    for table, key in enumerate(keys):
        module.embedding_bags[key].weight.data.copy_(torch.from_numpy(workload.first_rows(table)))
    embank.torch.convert(module, client, optimizer=_RULE, name=name)
    parameters = list(module.parameters())
    optimizer = torch.optim.SGD(parameters)

    def update() -> None:
        if clips:  # It takes the norm, and the limit leaves the checked gradients as they are.
            nn.utils.clip_grad_norm_(parameters, 1e30)
        optimizer.step()
        optimizer.zero_grad()

    step = checked_step(workload, lambda batch: module(batch).values(), update, "convert")
    for number in range(WARM_STEPS):
        step(number)
    return step


def fields() -> Iterator[Result]:
    with local_shards() as (_, client):
        plain = nn.ModuleList(nn.Embedding(_ROWS, _DIM) for _ in range(_FIELDS))
        own = nn.ModuleList(
            embank.torch.Embedding.from_torch(module, client, f"own/{number}", optimizer=_RULE)
            for number, module in enumerate(plain)
        )
        joined = embank.torch.EmbeddingCollection({str(n): m.table for n, m in enumerate(own)})
        converted = embank.torch.convert(plain, client, optimizer=_RULE)
        remote = embank.torch.Optimizer(own)
        local = torch.optim.SGD(converted.parameters())

        def apart(modules: nn.ModuleList) -> Callable[[torch.Tensor], list[torch.Tensor]]:
            return lambda ids: [module(line) for module, line in zip(modules, ids, strict=True)]

        def as_dict(ids: torch.Tensor) -> list[torch.Tensor]:
            return list(joined({str(number): line for number, line in enumerate(ids)}).values())

        steps = {
            "own": _fields_step(apart(own), remote),
            "joined": _fields_step(as_dict, remote),
            "apart": _fields_step(apart(converted), local),
            "all": _fields_step(lambda ids: embank.torch.lookup_all(converted, ids), local),
        }
        times = in_turns(steps)
    work = f"{_FIELDS} nn.Embeddings converted"
    yield times_as_long(f"{work}, against as many Embeddings", times["apart"], times["own"])
    yield times_as_long(
        "with lookup_all, against EmbeddingCollection", times["all"], times["joined"]
    )


def _fields_step(
    look_up: Callable[[torch.Tensor], Sequence[torch.Tensor]], optimizer: torch.optim.Optimizer
) -> Callable[[int], None]:
    generator = torch.Generator().manual_seed(0)
    batches = itertools.cycle(torch.randint(_ROWS, (8, _FIELDS, _BATCH), generator=generator))
    head = nn.Linear(_FIELDS * _DIM, 1)

    def step(number: int) -> None:
        head(torch.cat(list(look_up(next(batches))), dim=1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def meta() -> Iterator[Result]:
    """It needs 10 GB of free memory, for the shard."""
    # In a new process, whose resident memory owes nothing to earlier benchmarks.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        size, growth = process.submit(_convert_huge_table).result()
    work = f"the trainer's peak growth, converting {size / 1e9:.1f} GB on the meta device"
    yield Figure(work, growth / 1e6, "MB", 20, note="with a step and a state dict")


def _convert_huge_table() -> tuple[int, int]:
    """The bytes of the table, and those that this process grew by."""

    def convert_and_train(client: embank.Client, rows: int) -> None:
        model = nn.EmbeddingBag(rows, 64, device="meta")
        with warnings.catch_warnings(action="ignore"):  # That its state dict is a reference.
            options = {"name": str(rows), "state_dict_limit": 0}
            embank.torch.convert(model, client, optimizer=embank.optim.SGD(lr=LR), **options)
        optimizer = torch.optim.SGD(model.parameters())
        ids = torch.randint(rows, (256, 8))
        before = model(ids)
        before.sum().backward()
        optimizer.step()
        assert (model(ids) < before).all()
        model.load_state_dict(model.state_dict())

    with local_shards() as (_, client):
        convert_and_train(client, 1000)  # So that code is loaded and kernels are compiled.
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # The peak starts again from what is resident now.
        before = peak_resident(os.getpid())
        convert_and_train(client, 40_000_000)
        growth = peak_resident(os.getpid()) - before
        return client.table("40000000").info().bytes, growth


PARTS = {
    "collection": Part(collection, ("wide", "many", "crowd")),
    "fields": Part(fields),
    "meta": Part(meta),
}

if __name__ == "__main__":
    main(PARTS, __doc__)
