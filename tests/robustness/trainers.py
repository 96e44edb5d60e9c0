"""Trainers that check each lookup against the models, and let no error of the client pass."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embank
from tests.harness.waiting import eventually
from tests.robustness.models import (
    DIM,
    IDS,
    RPROP,
    SGD,
    EvictingModel,
    SharedModel,
    TableModel,
)

PATIENCE = 120  # Seconds. Every fault is mended sooner.
_ASYNC_TRAINERS, _RANKS = 2, 2
_BAGS, _BAG_SIZE = 8, 2
_PAUSE = 0.05  # Between steps. It leaves the cores to shards that are starting.
_STEPS_TO_A_DELETE = 5
_STEPS_TO_A_WHOLE_CHECK = 8


def _batch(rng, tables):
    """Each table's bags, and a gradient for each bag."""
    bags = rng.integers(IDS, size=(tables, _BAGS, _BAG_SIZE))
    return bags, rng.integers(-3, 4, (tables, _BAGS, DIM)).astype(np.float32)


def _look_up(features, models, bags):
    return features.lookup(
        np.stack([model.ids(own) for model, own in zip(models, bags, strict=True)])
    )


def _check_lookup(found, models, bags):
    for model, own in zip(models, bags, strict=True):
        np.testing.assert_array_equal(found[model.name], model.weight[own].sum(axis=1), model.name)


def _delete_some(client, models, rng):
    model, numbers = models[rng.integers(len(models))], rng.integers(IDS, size=10)
    assert client.table(model.name).delete(model.ids(numbers)) == model.delete(numbers), model.name


class AsyncTrainer:
    """One push goes to the shared tables, to its own, and to those that evict."""

    def __init__(self, addresses, number, shared, seed):
        self.client = embank.connect(addresses, timeout=PATIENCE)
        self.steps = 0
        self._number = number
        self._rng = np.random.default_rng([seed, number])
        self._shared = shared
        one, other = ("memory", "disk") if number % 2 else ("disk", "memory")
        self._own = [
            TableModel(f"any{number}", RPROP, admit_after=2, storage=one),
            TableModel(f"rows{number}", SGD, rows=IDS, shards=1, storage=other),
        ]
        self.evicting = [
            EvictingModel(f"bounded{number}", max_rows=EvictingModel.MAX_ROWS, storage=one),
            EvictingModel(f"expiring{number}", expire_after=0.5, storage=other),
        ]
        self.models = [*self._own, *self.evicting]
        self._features = embank.Features(
            {model.name: model.create(self.client) for model in (*shared, *self._own)}
        )
        self._evicting_tables = [model.create(self.client) for model in self.evicting]

    def step(self):
        shared_bags, _ = _batch(self._rng, len(self._shared))
        own_bags, own_gradients = _batch(self._rng, len(self._own))
        found = self._checked_lookup(shared_bags, own_bags)
        ones = np.ones((len(self._shared), _BAGS, DIM), np.float32)
        gradients = [found.gradient(np.hstack([*ones, *own_gradients]))]
        for model, table in zip(self.evicting, self._evicting_tables, strict=True):
            ids = model.next_ids(self._rng)
            gradients.append(table.gradient(ids, np.ones((len(ids), DIM))))

        for model, bags in zip(self._shared, shared_bags, strict=True):
            np.add.at(model.sent[self._number], bags, 1)
        self.client.push(*gradients)
        for model in self._shared:
            model.acknowledged[self._number] = model.sent[self._number]
        for model, bags, gradient in zip(self._own, own_bags, own_gradients, strict=True):
            model.update(bags, gradient)
        for model in self.evicting:
            model.update()

        self.steps += 1
        if self.steps % _STEPS_TO_A_DELETE == 0:
            _delete_some(self.client, self._own, self._rng)
        if self.steps % _STEPS_TO_A_WHOLE_CHECK == 0:
            for model in self.models:
                model.check(self.client)

    def _checked_lookup(self, shared_bags, own_bags):
        floors = [model.acknowledged.sum(axis=0) for model in self._shared]
        found = _look_up(self._features, [*self._shared, *self._own], [*shared_bags, *own_bags])
        _check_lookup(found, self._own, own_bags)
        for model, bags, floor in zip(self._shared, shared_bags, floors, strict=True):
            counts, ceiling = -found[model.name].T, model.sent.sum(axis=0)
            assert (counts >= floor[bags].sum(axis=1)).all(), f"{model.name} has lost a push"
            assert (counts <= ceiling[bags].sum(axis=1)).all(), f"{model.name} repeated a push"
        return found


class SyncTrainers:
    """The ranks take each step side by side. Rows are deleted between steps."""

    def __init__(self, addresses, seed):
        self.clients = [embank.connect(addresses, timeout=PATIENCE, rank=n) for n in range(_RANKS)]
        self.steps = 0
        self._rng = np.random.default_rng([seed, _ASYNC_TRAINERS])
        mode = embank.Sync(_RANKS, reduce="sum", timeout=PATIENCE)
        self.models = [
            TableModel("sync-rows", RPROP, rows=IDS, update=mode),
            TableModel("sync-any", RPROP, admit_after=2, update=mode, storage="disk"),
            TableModel("sync-placed", SGD, shards=1, update=mode),
        ]
        self._features = [
            embank.Features({model.name: model.create(client) for model in self.models})
            for client in self.clients
        ]

    def step(self):
        batches = [_batch(self._rng, len(self.models)) for _ in range(_RANKS)]
        pushes = []
        for rank in self._rng.permutation(_RANKS):
            bags, gradients = batches[rank]
            found = _look_up(self._features[rank], self.models, bags)
            _check_lookup(found, self.models, bags)
            pushes.append(self.clients[rank].push_async(found.gradient(np.hstack(gradients))))
            time.sleep(_PAUSE / 2)  # So that faults meet shards that hold a gradient.
        for push in pushes:
            push.result()
        all_bags, all_gradients = (np.hstack(parts) for parts in zip(*batches, strict=True))
        for model, bags, gradient in zip(self.models, all_bags, all_gradients, strict=True):
            model.update(bags, gradient)

        self.steps += 1
        if self.steps % _STEPS_TO_A_DELETE == 0:
            _delete_some(self.clients[0], self.models, self._rng)
        if self.steps % _STEPS_TO_A_WHOLE_CHECK == 0:
            for model in self.models:
                model.check(self.clients[-1])


class Training:
    """All trainers, each on a thread."""

    def __init__(self, addresses, seed):
        shared = [
            SharedModel("shared-rows", _ASYNC_TRAINERS, rows=IDS),
            SharedModel("shared-any", _ASYNC_TRAINERS, storage="disk"),
        ]
        free = [AsyncTrainer(addresses, n, shared, seed) for n in range(_ASYNC_TRAINERS)]
        ranks = SyncTrainers(addresses, seed)
        self.trainers = [*free, ranks]
        self.evicting = [model for trainer in free for model in trainer.evicting]
        self._models = shared + [model for trainer in self.trainers for model in trainer.models]
        self._clients = [trainer.client for trainer in free] + ranks.clients
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(len(self.trainers))
        self._futures = [self._pool.submit(self._train, trainer) for trainer in self.trainers]

    def wait_for_steps(self):
        """Until each trainer has taken a whole step that began after this call."""
        wanted = {trainer: trainer.steps + 2 for trainer in self.trainers}

        def behind():
            for future in self._futures:
                if future.done():
                    future.result()
            return [trainer for trainer, steps in wanted.items() if trainer.steps < steps]

        eventually(lambda: not behind(), lambda: f"steps of {behind()}", PATIENCE)

    def stop(self):
        self._done.set()
        for future in self._futures:
            future.result()

    def check(self, addresses):
        """Compare every table with its model, through a new client."""
        with embank.connect(addresses, timeout=PATIENCE) as client:
            assert client.tables() == sorted(model.name for model in self._models)
            for model in self._models:
                model.check(client)

    def close(self):
        self._done.set()
        for client in self._clients:
            client.__exit__(RuntimeError, None, None)  # It gives up what is pending.
        self._pool.shutdown()

    def _train(self, trainer):
        while not self._done.wait(_PAUSE):
            trainer.step()
