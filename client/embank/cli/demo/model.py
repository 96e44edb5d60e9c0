"""The demo's model: the mean of a docstring's rows, then a linear layer, both on the shards."""

from collections.abc import Sequence

import numpy as np

import embank
from embank.cli.demo.docstrings import PACKAGES, ROWS, Examples

TABLE = "words"
DIM = 32
TRAINERS = 2
UPDATES = 40


def connect(addresses: Sequence[str], rank: int | None = None) -> embank.Client:
    """The demo's cluster is its own. Variables that are meant for the user's do not apply."""
    return embank.connect(addresses, rank=rank, token="", tls=False, namespace="")


class Model:
    """The first process to make one creates the table and the parameter. The rest open them."""

    def __init__(self, client: embank.Client) -> None:
        # Rprop wants the whole batch's gradient, so each update waits for every trainer's share.
        update = embank.Sync(TRAINERS, reduce="sum", timeout=120)
        optimizer = embank.optim.Rprop(weight_decay=0.1)
        init = embank.init.Normal(std=0.1)
        first = np.random.default_rng(0).normal(0, 0.1, (DIM, len(PACKAGES))).astype(np.float32)
        self._client = client
        self._words = client.create_table(
            TABLE, rows=ROWS, dim=DIM, init=init, optimizer=optimizer, update=update
        )
        self._linear = client.create_parameter("linear", first, optimizer=optimizer, update=update)

    def step(self, examples: Examples) -> float:
        """Push the gradient of the summed cross-entropy, and return that loss."""
        bags = self._words.embedding_bag(*examples.batch(), mode="mean")
        weight = self._linear.read()
        scores = bags.values @ weight
        scores -= scores.max(axis=1, keepdims=True)
        log_probabilities = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        right = np.arange(len(examples)), examples.labels
        error = np.exp(log_probabilities)
        error[right] -= 1
        self._client.push(
            bags.gradient(error @ weight.T), self._linear.gradient(bags.values.T @ error)
        )
        return -float(log_probabilities[right].sum())

    def accuracy(self, examples: Examples) -> float:
        bags = self._words.embedding_bag(*examples.batch(), mode="mean")
        scores = bags.values @ self._linear.read()
        return float(np.mean(scores.argmax(axis=1) == examples.labels))
