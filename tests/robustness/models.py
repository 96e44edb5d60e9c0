"""Plain models of the tables. Every number is a small multiple of 1/8, so sums are exact."""

import numpy as np

import embank

IDS, DIM = 300, 4
ALL_IDS = np.arange(IDS)
ZERO = embank.init.Constant(0)
SGD = embank.optim.SGD(lr=1.0)
RPROP = embank.optim.Rprop(lr=1.0, etas=(0.5, 2.0), step_sizes=(0.125, 4.0))
_FAR = 10**15 + 7  # Spreads ids over the int64 range.


def summed(bags, gradient):
    """The gradient of each row, given one for each bag of sums."""
    rows = np.zeros((IDS, DIM), np.float32)
    np.add.at(rows, bags, gradient[:, None])
    return rows


class TableModel:
    """A table whose updates have one order. `options` go to `create_table`."""

    def __init__(self, name, optimizer, **options):
        self.name = name
        self._optimizer = optimizer
        self._options = options
        self.weight = np.zeros((IDS, DIM), np.float32)
        self._prev = np.zeros_like(self.weight)
        self._step_size = np.ones_like(self.weight)
        self._pushes = np.zeros(IDS, int)  # Since each id was last deleted.

    def create(self, client):
        return client.create_table(
            self.name, dim=DIM, optimizer=self._optimizer, init=ZERO, **self._options
        )

    def ids(self, numbers):
        """The table's ids for these rows of the model."""
        return numbers if "rows" in self._options else numbers * _FAR

    def update(self, bags, gradient):
        touched = np.unique(bags)
        self._pushes[touched] += 1
        rows = touched[self._stored()[touched]]
        row_gradients = summed(bags, gradient)[rows]
        if self._optimizer is SGD:
            self.weight[rows] -= row_gradients
            return
        agreement = row_gradients * self._prev[rows]
        factor = np.select([agreement < 0, agreement > 0], RPROP.etas, 1)
        self._step_size[rows] = np.clip(self._step_size[rows] * factor, *RPROP.step_sizes)
        self._prev[rows] = np.where(agreement < 0, 0, row_gradients)
        self.weight[rows] -= np.sign(self._prev[rows]) * self._step_size[rows]

    def delete(self, numbers):
        """Returns how many rows were stored."""
        stored = self._stored()[np.unique(numbers)].sum()
        self.weight[numbers] = 0
        self._prev[numbers] = 0
        self._step_size[numbers] = 1
        self._pushes[numbers] = 0
        return stored

    def check(self, client):
        table, ids = client.table(self.name), self.ids(ALL_IDS)
        np.testing.assert_array_equal(table.read(ids), self.weight, self.name)
        np.testing.assert_array_equal(table.contains(ids), self._stored(), self.name)
        if self._optimizer is RPROP:
            state = table.state(ids)
            np.testing.assert_array_equal(state["prev"], self._prev, self.name)
            np.testing.assert_array_equal(state["step_size"], self._step_size, self.name)

    def _stored(self):
        if "rows" in self._options:
            return np.ones(IDS, bool)
        return self._pushes >= self._options.get("admit_after", 1)


class SharedModel(TableModel):
    """A table to which several trainers push ones, so that a row counts its pushes.

    A lookup must have every push that was acknowledged before it, and none that was not yet sent.
    """

    def __init__(self, name, trainers, **options):
        super().__init__(name, SGD, **options)
        self.sent = np.zeros((trainers, IDS))
        self.acknowledged = np.zeros((trainers, IDS))

    def check(self, client):
        """Once no trainer runs."""
        counts = -client.table(self.name).read(self.ids(ALL_IDS))
        expected = np.broadcast_to(self.acknowledged.sum(axis=0)[:, None], counts.shape)
        np.testing.assert_array_equal(counts, expected, self.name)


class EvictingModel:
    """A table that gets ones for a few hot ids in every step, and for some ids that are cold.

    Which cold rows are evicted depends on the shards and on the clock. But a row that is stored has
    each push since its last eviction, and under `max_rows` the rows of the last steps are stored.
    """

    MAX_ROWS = 240
    _HOT, _COLD = 4, 8  # Ids in a step.
    _KEPT_STEPS = 4  # Their ids fit in one shard's share, also when there are three.

    def __init__(self, name, **options):
        self.name = name
        self._options = options
        self._counts = np.zeros(IDS * 4)
        self._last_steps = np.full(len(self._counts), -np.inf)
        self._step = 0
        self.evictions = 0

    def create(self, client):
        return client.create_table(self.name, dim=DIM, optimizer=SGD, init=ZERO, **self._options)

    def next_ids(self, rng):
        """Cold ids are those that `check` has seen to have no row, which only a push can change."""
        hot = np.arange(self._HOT if "max_rows" in self._options else 0)
        absent = np.setdiff1d(np.flatnonzero(self._counts == 0), hot)
        self._next = np.concatenate([hot, rng.choice(absent, self._COLD, replace=False)])
        return self._next * _FAR

    def update(self):
        self._step += 1
        self._counts[self._next] += 1
        self._last_steps[self._next] = self._step

    def check(self, client):
        counts = -client.table(self.name).read(np.arange(len(self._counts)) * _FAR)
        is_evicted = (counts == 0).all(axis=1) & (self._counts > 0)
        if "max_rows" in self._options:
            ages = self._step - self._last_steps[is_evicted]
            assert (ages >= self._KEPT_STEPS).all(), f"{self.name} has lost a recent row"
            assert np.count_nonzero(counts[:, 0]) <= self.MAX_ROWS
        self._counts[is_evicted] = 0
        self.evictions += int(is_evicted.sum())
        expected = np.broadcast_to(self._counts[:, None], counts.shape)
        np.testing.assert_array_equal(counts, expected, self.name)
