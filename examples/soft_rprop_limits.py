"""Measure where SoftRprop does badly, each case beside what to use instead.

    python examples/soft_rprop_limits.py ratings.csv train.csv test.csv

It prints the table of SoftRprop's limits in docs/optimizers.md.
"""

import argparse
from collections.abc import Iterator

import numpy as np

import embank
import movielens
import text_classifier
import training
from compare_optimizers import accuracy, add_files, final_score, print_header, print_row, rmse
from embank import init, optim
from movielens import DECAY, FACTORS, Floats, Integers
from training import Recipe

SOFT = Recipe(optim.SoftRprop(), batch=256, epochs=10)
ROWWISE = SOFT._replace(optimizer=optim.SoftRprop(rowwise=True))
ADAGRAD = SOFT._replace(optimizer=optim.Adagrad(lr=0.1))


class Unshuffled(Recipe):
    def batches(self, examples: int, rng: np.random.Generator) -> list[np.ndarray]:
        return np.split(np.arange(examples), range(self.batch, examples, self.batch))


class BiasInRow:
    """The model of movielens.py, with each bias as the last element of its factors' row."""

    def __init__(self, client: embank.Client, data: movielens.Data, recipe: Recipe) -> None:
        self.client = client
        self.tables = []
        rng = np.random.default_rng(0)
        for name, rows in {"users": data.user_count, "movies": data.movie_count}.items():
            first = np.hstack([rng.normal(0, 0.1, (rows, FACTORS)), np.zeros((rows, 1))])
            table = client.create_table(
                name, rows=rows, dim=FACTORS + 1, optimizer=recipe.optimizer
            )
            table.write(np.arange(rows), first)
            self.tables.append(table)

    def forward(self, users: Integers, movies: Integers) -> tuple[Floats, list[embank.Lookup]]:
        lookups = self.client.lookup(*map(embank.Rows, self.tables, [users, movies]))
        user, movie = (lookup.values for lookup in lookups)
        return (user * movie)[:, :-1].sum(axis=1) + user[:, -1] + movie[:, -1], lookups

    def step(self, users: Integers, movies: Integers, targets: Floats) -> None:
        predictions, lookups = self.forward(users, movies)
        error = (predictions - targets)[:, None]
        gradients = []
        for own, other in zip(lookups, reversed(lookups), strict=True):
            slopes = np.hstack([other.values[:, :-1], np.ones_like(error)])
            gradients.append(own.gradient(error * slopes + DECAY * own.values))
        self.client.push(*gradients)


def wide_logistic(client: embank.Client, data: movielens.Data, recipe: Recipe) -> Iterator[float]:
    """The held-out log-loss of "is the rating above the mean?", with a weight for each feature.

    The features are the user, the movie, and the user crossed with each of three groupings of the
    movies. Most of the crosses are rare, as in a click model.
    """
    keys = [np.char.mod("user %d", data.users), np.char.mod("movie %d", data.movies)]
    keys += [keys[0] + np.char.mod(f" %d/{size}", data.movies // size) for size in (30, 300, 3000)]
    ids = embank.hash_ids(np.stack(keys, axis=1))
    clicks = data.targets > 0
    table = client.create_table("wide", dim=1, init=init.Constant(0.0), optimizer=recipe.optimizer)
    rng = np.random.default_rng(0)
    for _ in range(recipe.epochs):
        for batch in recipe.batches(len(data.train), rng):
            logits = table.embedding_bag(ids[data.train[batch]], mode="sum")
            error = 1 / (1 + np.exp(-logits.values)) - clicks[data.train[batch], None]
            client.push(logits.gradient(error))
        scores = table.embedding_bag(ids[data.test], mode="sum").values[:, 0]
        yield float(np.mean(np.logaddexp(0, scores) - clicks[data.test] * scores))


def ill_conditioned(client: embank.Client, optimizer: optim.Optimizer) -> Iterator[float]:
    """The share of the first loss that is left of a least-squares problem, on the full batch.

    The 50 columns' scales span four decades, and the right weights are their inverses.
    """
    rng = np.random.default_rng(0)
    scales = np.logspace(-3, 1, 50)
    inputs = rng.standard_normal((500, len(scales))) * scales
    targets = inputs @ (1 / scales)
    weight = client.create_parameter("weight", np.zeros_like(scales), optimizer=optimizer)
    for _ in range(200):
        error = inputs @ weight.read() - targets
        weight.push(inputs.T @ error)
        yield float(np.mean(error**2) / np.mean(targets**2))


def cases(
    client: embank.Client, ratings: movielens.Data, texts: text_classifier.Data
) -> Iterator[tuple[str, str, float, str, float]]:
    """What is tried, what is measured, SoftRprop's score, the remedy, and its score."""

    def log_loss(recipe: Recipe) -> float:
        return final_score(client, wide_logistic(client, ratings, recipe))

    def mixed(recipe: Recipe) -> float:
        model = BiasInRow(client, ratings, recipe)
        return final_score(client, movielens.train(model, ratings, recipe))

    def loss_left(optimizer: optim.Optimizer) -> float:
        return final_score(client, ill_conditioned(client, optimizer))

    yield (
        "a wide logistic model",
        "log-loss",
        log_loss(SOFT),
        "`Adagrad(lr=0.1)`",
        log_loss(ADAGRAD),
    )
    large, small = (rmse(client, ratings, SOFT, std) for std in (1.0, 0.1))
    yield "first values of `Normal(std=1)`", "RMSE", large, "`Normal(std=0.1)`", small
    ordered, shuffled = (accuracy(client, texts, recipe) for recipe in (Unshuffled(*SOFT), SOFT))
    yield "texts in the file's order", "accuracy", ordered, "shuffled epochs", shuffled
    together, apart = mixed(ROWWISE), rmse(client, ratings, ROWWISE)
    yield "`rowwise=True`, bias and factors in one row", "RMSE", together, "two tables", apart
    soft, full = loss_left(SOFT.optimizer), loss_left(optim.Rprop())
    yield (
        "ill-conditioned least squares, full batch",
        "share of the loss left",
        soft,
        "`Rprop()`",
        full,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_files(parser)
    arguments = parser.parse_args()
    ratings = movielens.read_data(arguments.ratings)
    texts = text_classifier.read_data(arguments.train, arguments.test)
    print_header("case", "score", "`SoftRprop`", "instead", "gives")
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        for case, score, bad, remedy, good in cases(client, ratings, texts):
            print_row(case, score, f"{bad:#.3g}", remedy, f"{good:#.3g}")


if __name__ == "__main__":
    with training.one_line_errors():
        main()
