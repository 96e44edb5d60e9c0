"""A program written against release 0.1.0, which checks each result against a NumPy model.

    python trainer.py train ADDRESSES FOLDER    runs every scenario, and keeps the models in FOLDER
    python trainer.py resume ADDRESSES FOLDER   compares the tables with those models, and trains on

Both print JSON: the files of embank that were imported, and each scenario's traceback or null.
Add scenarios, but do not adapt these to a change in embank: they stand for users' programs.
"""

import json
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank

ROWS = 24
DIM = 4
STEPS = 3
EPS = 1e-3
BAG_SIZES = (3, 0, 1, 7, 4)
OFFSETS = np.cumsum([0, *BAG_SIZES[:-1]])
BAG_OF_ENTRY = np.repeat(np.arange(len(BAG_SIZES)), BAG_SIZES)

assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


class Model:
    """Adagrad on a dense array, in float64."""

    def __init__(self, name, ids, weight, dtype="float32"):
        self.name = name
        self.ids = ids  # The id of each row of `weight`, or None for a parameter.
        self.weight = weight.astype(np.float64)
        self.squares = np.ones_like(self.weight)
        self.dtype = dtype
        self.lr = 0.5

    def update(self, gradient):
        self.squares += gradient**2
        self.weight -= self.lr * gradient / (np.sqrt(self.squares) + EPS)

    def update_rows(self, rows, gradients):
        summed = np.zeros_like(self.weight)
        np.add.at(summed, rows, gradients)
        self.update(summed)

    def check(self, client):
        if self.ids is None:
            parameter = client.parameter(self.name)
            values, state = parameter.read(), parameter.state()
        else:
            table = client.table(self.name)
            values, state = table.read(self.ids), table.state(self.ids)
        assert values.dtype == self.dtype
        rounding = max(1e-4, float(np.finfo(self.dtype).eps))
        assert_close(values, self.weight, rtol=rounding, err_msg=self.name)
        assert_close(state["sum"], self.squares, err_msg=self.name)


class Job(NamedTuple):
    """What a scenario is given. It returns the models of the tables that it has trained."""

    name: str
    client: embank.Client
    addresses: str
    folder: Path
    rng: np.random.Generator

    def normal(self, *shape):
        """Numbers that half precision holds exactly."""
        return self.rng.standard_normal(shape).astype(np.float16).astype(np.float32)

    def entries(self):
        return self.rng.integers(0, ROWS, len(BAG_OF_ENTRY))

    def table(self, suffix="", dtype="float32", update=None):
        name = self.name + suffix
        table = self.client.create_table(
            name, rows=ROWS, dim=DIM, dtype=dtype, optimizer=adagrad(), update=update
        )
        model = Model(name, np.arange(ROWS), self.normal(ROWS, DIM), dtype)
        table.write(model.ids, model.weight)
        return table, model


def adagrad():
    # From an accumulator of 0, the first step would not depend on the gradient's size.
    return embank.optim.Adagrad(lr=0.5, eps=EPS, initial_accumulator_value=1.0)


def bag_sums(entries):
    sums = np.zeros((len(BAG_SIZES), *entries.shape[1:]))
    np.add.at(sums, BAG_OF_ENTRY, entries)
    return sums


def push_rows(job, table, model):
    rows, gradients = job.entries(), job.normal(len(BAG_OF_ENTRY), DIM)
    table.push(model.ids[rows], gradients)
    model.update_rows(rows, gradients)


def bags(job, mode, weighted=False, dtype="float32"):
    table, model = job.table(dtype=dtype)
    for _ in range(STEPS):
        ids, grad = job.entries(), job.normal(len(BAG_SIZES), DIM)
        weights = job.normal(len(ids)) if weighted else None
        shares = weights if weighted else np.ones(len(ids))
        if mode == "mean":
            shares = shares / np.array(BAG_SIZES)[BAG_OF_ENTRY]
        lookup = table.embedding_bag(ids, OFFSETS, mode=mode, per_sample_weights=weights)
        expected = bag_sums(shares[:, None] * model.weight[ids])
        assert_close(lookup.values, expected, atol=1e-2 if dtype == "float16" else 1e-4)
        if weighted:
            products = (model.weight[ids] * grad[BAG_OF_ENTRY]).sum(axis=1)
            assert_close(lookup.input_gradient(grad), products)
        job.client.push(lookup.gradient(grad))
        model.update_rows(ids, shares[:, None] * grad[BAG_OF_ENTRY])
    return [model]


def max_bags(job):
    table, model = job.table()
    for _ in range(STEPS):
        ids, grad = job.rng.integers(0, ROWS, (5, 4)), job.normal(5, DIM)
        lookup = table.embedding_bag(ids, mode="max")
        assert_close(lookup.values, model.weight[ids].max(axis=1))
        job.client.push(lookup.gradient(grad))
        winners = np.take_along_axis(ids, model.weight[ids].argmax(axis=1), axis=1)
        gradient = np.zeros_like(model.weight)
        np.add.at(gradient, (winners, np.arange(DIM)), grad)
        model.update(gradient)
    return [model]


def rows(job):
    table, model = job.table()
    for _ in range(STEPS):
        ids, grad = job.rng.integers(0, ROWS, (5, 4)), job.normal(5, 4, DIM)
        (lookup,) = job.client.lookup(embank.Rows(table, ids))
        assert_close(lookup.values, model.weight[ids])
        job.client.push(lookup.gradient(grad))
        model.update_rows(ids, grad)
    return [model]


def several_tables(job):
    """One lookup and one push, in which the first table has two gradients."""
    first, first_model = job.table("_first")
    second, second_model = job.table("_second")
    for _ in range(STEPS):
        ids = job.rng.integers(0, ROWS, (3, 5, 2))
        grad = job.normal(5, DIM)
        lookups = job.client.lookup(
            embank.Bags(first, ids[0], mode="sum"),
            embank.Bags(second, ids[1], mode="mean"),
            embank.Rows(first, ids[2, :, 0]),
        )
        assert_close(lookups[0].values, first_model.weight[ids[0]].sum(axis=1))
        assert_close(lookups[1].values, second_model.weight[ids[1]].mean(axis=1))
        assert_close(lookups[2].values, first_model.weight[ids[2, :, 0]])
        job.client.push(*(lookup.gradient(grad) for lookup in lookups))
        first_model.update_rows(np.hstack([ids[0], ids[2, :, :1]]), grad[:, None])
        second_model.update_rows(ids[1], grad[:, None] / 2)
    return [first_model, second_model]


def attention(job):
    table, model = job.table()
    scale = DIM**-0.5
    for _ in range(STEPS):
        ids = job.entries()
        query, grad = job.normal(2, len(BAG_SIZES), DIM)
        keys = model.weight[ids]
        powers = np.exp(scale * (keys * query[BAG_OF_ENTRY]).sum(axis=1, keepdims=True))
        shares = powers / bag_sums(powers)[BAG_OF_ENTRY]
        d_shares = (keys * grad[BAG_OF_ENTRY]).sum(axis=1, keepdims=True)
        d_products = scale * shares * (d_shares - bag_sums(shares * d_shares)[BAG_OF_ENTRY])

        lookup = table.attention_bag(query, ids, OFFSETS)
        assert_close(lookup.values, bag_sums(shares * keys))
        assert_close(lookup.input_gradient(grad), bag_sums(d_products * keys))
        job.client.push(lookup.gradient(grad))
        model.update_rows(ids, shares * grad[BAG_OF_ENTRY] + d_products * query[BAG_OF_ENTRY])
    return [model]


def table_without_rows(job):
    table = job.client.create_table(
        job.name, dim=DIM, optimizer=adagrad(), init=embank.init.Constant(0.25)
    )
    model = Model(job.name, job.rng.integers(-(2**63), 2**63, ROWS), np.full((ROWS, DIM), 0.25))
    stored = np.zeros(ROWS, bool)
    for _ in range(STEPS):
        entries, grad = job.entries(), job.normal(len(BAG_SIZES), DIM)
        lookup = table.embedding_bag(model.ids[entries], OFFSETS, mode="sum")
        assert_close(lookup.values, bag_sums(model.weight[entries]))
        job.client.push(lookup.gradient(grad))
        model.update_rows(entries, grad[BAG_OF_ENTRY])
        stored[entries] = True
        assert table.contains(model.ids).tolist() == stored.tolist()
    return [model]


def async_ranks(job):
    """Both ranks look up before either pushes, and each push is an update of its own."""
    _, model = job.table(update=embank.Async())
    with (
        embank.connect(job.addresses, rank=0) as first,
        embank.connect(job.addresses, rank=1) as second,
    ):
        for _ in range(STEPS):
            pushes = []
            for client in (first, second):
                ids, grad = job.entries(), job.normal(len(BAG_SIZES), DIM)
                lookup = client.table(job.name).embedding_bag(ids, OFFSETS, mode="sum")
                pushes.append((client, lookup.gradient(grad)))
                model.update_rows(ids, grad[BAG_OF_ENTRY])
            for client, gradient in pushes:
                client.push_async(gradient).result()
    return [model]


def sync_ranks(job):
    """Each step is one update, on the mean of the two ranks' gradients."""
    _, model = job.table(update=embank.Sync(2, timeout=30))
    ids = job.rng.integers(0, ROWS, (STEPS, 2, 5, 3))
    grads = job.normal(STEPS, 2, 5, DIM)

    def train_rank(rank):
        with embank.connect(job.addresses, rank=rank) as client:
            table = client.table(job.name)
            for step in range(STEPS):
                lookup = table.embedding_bag(ids[step, rank], mode="sum")
                client.push(lookup.gradient(grads[step, rank]))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train_rank, range(2)))
    for step in range(STEPS):
        model.update_rows(ids[step], grads[step][:, :, None] / 2)
    return [model]


def hyperparameters(job):
    table, model = job.table()
    for lr in (0.25, 0.125):
        table.set_hyperparameters(lr=lr)
        model.lr = lr
        assert table.info().hyperparameters["lr"] == lr
        push_rows(job, table, model)
    return [model]


def parameter(job):
    value = job.normal(30, 20)  # Large enough for several rows, and so for several shards.
    handle = job.client.create_parameter(job.name, value, optimizer=adagrad())
    model = Model(job.name, None, value)
    for _ in range(STEPS):
        grad = job.normal(*value.shape)
        (lookup,) = job.client.lookup(embank.Rows(handle))
        assert_close(lookup.values, model.weight)
        job.client.push(lookup.gradient(grad))
        model.update(grad)
    return [model]


def save_and_load(job):
    table, model = job.table()
    push_rows(job, table, model)
    job.client.save(job.folder / "checkpoint", extra=b"epoch 1")
    table.push(model.ids, job.normal(ROWS, DIM))
    # Only this table, so that recovery must still build the others from their pushes.
    assert job.client.load(job.folder / "checkpoint", tables=[job.name]) == b"epoch 1"
    model.check(job.client)
    push_rows(job, table, model)
    return [model]


SCENARIOS = {
    "sum_bags": partial(bags, mode="sum"),
    "mean_bags": partial(bags, mode="mean"),
    "max_bags": max_bags,
    "weighted_bags": partial(bags, mode="sum", weighted=True),
    "half_precision": partial(bags, mode="mean", dtype="float16"),
    "rows": rows,
    "several_tables": several_tables,
    "attention": attention,
    "table_without_rows": table_without_rows,
    "async_ranks": async_ranks,
    "sync_ranks": sync_ranks,
    "hyperparameters": hyperparameters,
    "parameter": parameter,
    "save_and_load": save_and_load,
}


def train(job):
    models = SCENARIOS[job.name](job)
    for model in models:
        model.check(job.client)
    (job.folder / f"{job.name}.pickle").write_bytes(pickle.dumps(models))


def resume(job):
    for model in pickle.loads((job.folder / f"{job.name}.pickle").read_bytes()):
        model.check(job.client)
        if model.ids is None:
            continue
        table = job.client.table(model.name)
        if job.name == "sync_ranks":
            assert table.info().update == embank.Sync(2, timeout=30)
        else:
            push_rows(job, table, model)
            model.check(job.client)


def main(phase, addresses, folder):
    run = {"train": train, "resume": resume}[phase]
    failures = dict.fromkeys(SCENARIOS)
    for seed, name in enumerate(SCENARIOS):
        try:
            # A client each, because one whose push has failed refuses further pushes.
            with embank.connect(addresses) as client:
                run(Job(name, client, addresses, Path(folder), np.random.default_rng(seed)))
        except Exception:
            failures[name] = traceback.format_exc()
    files = [module.__file__ for name, module in sys.modules.items() if name.startswith("embank")]
    print(json.dumps({"files": files, "failures": failures}))


if __name__ == "__main__":
    main(*sys.argv[1:])
