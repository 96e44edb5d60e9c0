"""Random mixes of tables and features, and what PyTorch makes of them."""

from dataclasses import dataclass

import numpy as np
import torch

import embank
from tests.harness.reference_optimizers import optimizer_class

RULES = {
    "SGD": {"lr": 0.25},
    "Adagrad": {"lr": 0.1},
    "Rprop": {"lr": 0.125},
    "Adam": {"lr": 0.05},
    "RowwiseAdagrad": {"lr": 0.1},
}
FAR = 10**16 + 61  # Spreads the ids of a table without `rows` over the int64 range.


@dataclass
class TableCase:
    name: str
    rows: int
    dim: int
    dtype: str
    rule: str | None
    any_id: bool

    def ids(self, numbers):
        return (np.asarray(numbers) - self.rows // 2) * FAR if self.any_id else np.asarray(numbers)

    def create(self, client, **options):
        return client.create_table(
            self.name,
            rows=None if self.any_id else self.rows,
            dim=self.dim,
            dtype=self.dtype,
            optimizer=self.rule and getattr(embank.optim, self.rule)(**RULES[self.rule]),
            init=embank.init.Normal(std=1),
            **options,
        )


@dataclass
class FeatureCase:
    name: str
    table: TableCase
    mode: str
    padding: int | None
    longest: int


class Mix:
    """Gradients and weights are small multiples of a power of two, so most sums are exact."""

    def __init__(self, seed, dtypes=("float32", "float32", "float64")):
        rng = self.rng = np.random.default_rng(seed)
        self.tables = [
            TableCase(
                name=f"t{number}",
                rows=int(rng.choice([3, 20, 60])),
                dim=int(rng.choice([1, 3, 16, 50, 130])),
                dtype=str(rng.choice(dtypes)),
                rule=None if rng.random() < 0.15 else str(rng.choice(list(RULES))),
                any_id=bool(rng.random() < 0.4),
            )
            for number in range(rng.integers(1, 7))
        ]
        used = [*self.tables, *(self.tables[n] for n in rng.integers(len(self.tables), size=3))]
        self.features = [
            FeatureCase(
                name=f"f{number}",
                table=used[place],
                mode=str(rng.choice(["sum", "sum", "mean", "max"])),
                padding=1 if rng.random() < 0.3 else None,
                longest=int(rng.choice([1, 2, 8])),
            )
            for number, place in enumerate(rng.permutation(len(used)))
        ]

    def open(self, client, **options):
        tables = {case.name: case.create(client, **options) for case in self.tables}
        padded = [case for case in self.features if case.padding is not None]
        features = embank.Features(
            {case.name: tables[case.table.name] for case in self.features},
            mode={case.name: case.mode for case in self.features},
            padding_idx={case.name: int(case.table.ids(case.padding)) for case in padded},
        )
        return tables, features

    def batch(self):
        """Each feature's row numbers, the lengths, and each feature's weights or `None`."""
        rng, size = self.rng, self.rng.choice([0, 1, 5, 300, 300])
        lengths = np.array([rng.integers(0, case.longest + 1, size) for case in self.features])
        pairs = list(zip(self.features, lengths.sum(axis=1), strict=True))
        numbers = [rng.integers(case.table.rows, size=count) for case, count in pairs]
        weights = [
            rng.integers(-4, 5, count) / 2 if case.mode == "sum" else np.ones(count)
            for case, count in pairs
        ]
        return numbers, lengths, weights if rng.random() < 0.5 else None

    def arguments(self, numbers, lengths, weights):
        """What `Features.lookup` takes."""
        ids = [case.table.ids(own) for case, own in zip(self.features, numbers, strict=True)]
        return np.concatenate(ids), lengths, weights and np.concatenate(weights)

    def grad_output(self, lengths):
        """A mean's is scaled by 840, which every bag length up to 8 divides exactly."""
        parts = []
        for case, own in zip(self.features, lengths, strict=True):
            grad = self.rng.integers(-8, 9, (len(own), case.table.dim)) / 8
            parts.append(grad * (840 if case.mode == "mean" else 1))
        return np.concatenate(parts, axis=1)

    def contents(self, tables):
        """The bytes of every row and slot."""
        found = {}
        for case in self.tables:
            table, ids = tables[case.name], case.ids(range(case.rows))
            arrays = {"rows": table.read(ids), **table.state(ids), "stored": table.contains(ids)}
            found |= {(case.name, name): array.tobytes() for name, array in arrays.items()}
        return found


class TorchModel:
    """Each row is its own parameter, which has no gradient unless a bag holds it."""

    def __init__(self, mix, tables):
        self.mix = mix
        self.rows = {}
        self.optimizers = []
        for case in mix.tables:
            first = tables[case.name].read(case.ids(range(case.rows)))
            self.rows[case.name] = rows = [torch.tensor(row, requires_grad=True) for row in first]
            if case.rule:
                self.optimizers.append(optimizer_class(case.rule)(rows, **RULES[case.rule]))

    def weight(self, name):
        return torch.stack(self.rows[name])

    def step(self, numbers, lengths, weights, grad_output):
        """Returns the pooled rows, and the gradient of the weights."""
        pooled, factors = [], []
        touched = {name: set() for name in self.rows}
        for place, case in enumerate(self.mix.features):
            weight = self.weight(case.table.name)
            own = weights and torch.tensor(weights[place], dtype=weight.dtype, requires_grad=True)
            factors.append(own)
            touched[case.table.name] |= set(numbers[place].tolist()) - {case.padding}
            result = torch.nn.functional.embedding_bag(
                torch.tensor(numbers[place]),
                weight,
                torch.tensor(np.r_[0, lengths[place].cumsum()]),
                mode=case.mode,
                per_sample_weights=own if case.mode == "sum" else None,
                padding_idx=case.padding,
                include_last_offset=True,
            )
            pooled.append(result.double())
        values = torch.cat(pooled, dim=1)
        values.backward(torch.tensor(grad_output))
        for name, rows in self.rows.items():
            for number in set(range(len(rows))) - touched[name]:
                rows[number].grad = None
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        of_weights = weights and np.concatenate(
            [np.zeros(len(own)) if own.grad is None else own.grad.numpy() for own in factors]
        )
        return values.detach().numpy(), of_weights
