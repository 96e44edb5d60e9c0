"""Predict ratings by matrix factorisation, with the factors and biases on an embank cluster.

A prediction is the mean rating, plus the user's and the movie's bias, plus the product of their
factors. A tenth of the ratings is held out to measure the error.
"""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import embank
import training
from delimited import BadFile
from embank import init, optim
from ratings import read_ratings
from training import Recipe

FACTORS = 32
DECAY = 0.1  # The gradient of a penalty, for each rating, of 0.05 times its rows' squared norms.
RECIPES = {
    "rprop": Recipe(optim.Rprop(), batch=None, epochs=50),
    "rprop-minibatch": Recipe(optim.Rprop.minibatch(), batch=8192, epochs=30),
    "soft-rprop": Recipe(optim.SoftRprop(), batch=256, epochs=10),
    "adagrad": Recipe(optim.Adagrad(lr=0.1), batch=1024, epochs=10),
}
Integers = NDArray[np.int64]
Floats = NDArray[np.float32]


class Data(NamedTuple):
    """The first three have an element for each rating. Users and movies are numbered from 0."""

    users: Integers
    movies: Integers
    targets: Floats  # The ratings less the mean.
    train: Integers  # The positions of the ratings to train on,
    test: Integers  # and of those held out.
    user_count: int
    movie_count: int


def read_data(path: str) -> Data:
    file = read_ratings(path)
    count = len(file.ratings)
    if count < 10:
        raise BadFile(f"{path}: {count} ratings, but holding a tenth out takes 10")
    user_ids, users = np.unique(file.users, return_inverse=True)
    movie_ids, movies = np.unique(file.movies, return_inverse=True)
    test, train = np.split(np.random.RandomState(0).permutation(count), [count // 10])
    targets = file.ratings - file.ratings[train].mean()
    return Data(users, movies, targets, train, test, len(user_ids), len(movie_ids))


class Model:
    def __init__(
        self,
        client: embank.Client,
        name: str,
        data: Data,
        optimizer: optim.Optimizer,
        std: float = 0.1,
    ) -> None:
        def create(
            part: str, rows: int, dim: int, first: init.Normal | init.Constant
        ) -> embank.Table:
            return client.create_table(
                f"{name}/{part}",
                rows=rows,
                dim=dim,
                init=first,
                optimizer=optimizer,
                exist_ok=False,
            )

        self.client = client
        self.tables = [
            create("user_factors", data.user_count, FACTORS, init.Normal(std=std)),
            create("movie_factors", data.movie_count, FACTORS, init.Normal(std=std)),
            create("user_biases", data.user_count, 1, init.Constant(0.0)),
            create("movie_biases", data.movie_count, 1, init.Constant(0.0)),
        ]

    def forward(self, users: Integers, movies: Integers) -> tuple[Floats, list[embank.Lookup]]:
        """The predictions less the mean, and the four lookups, made in one round trip."""
        lookups = self.client.lookup(*map(embank.Rows, self.tables, [users, movies, users, movies]))
        user, movie, user_bias, movie_bias = (lookup.values for lookup in lookups)
        return (user * movie).sum(axis=1) + user_bias[:, 0] + movie_bias[:, 0], lookups

    def step(self, users: Integers, movies: Integers, targets: Floats) -> None:
        """One update on half the squared error, summed over the batch."""
        predictions, (user, movie, user_bias, movie_bias) = self.forward(users, movies)
        error = (predictions - targets)[:, None]
        self.client.push(
            user.gradient(error * movie.values + DECAY * user.values),
            movie.gradient(error * user.values + DECAY * movie.values),
            user_bias.gradient(error + DECAY * user_bias.values),
            movie_bias.gradient(error + DECAY * movie_bias.values),
        )


def train(model: Model, data: Data, recipe: Recipe) -> Iterator[float]:
    """Yields the held-out RMSE after each epoch."""
    rng = np.random.default_rng(0)
    for _ in range(recipe.epochs):
        for batch in recipe.batches(len(data.train), rng):
            chosen = data.train[batch]
            model.step(data.users[chosen], data.movies[chosen], data.targets[chosen])
        predictions, _ = model.forward(data.users[data.test], data.movies[data.test])
        yield float(np.sqrt(np.mean((predictions - data.targets[data.test]) ** 2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    arguments, recipe = training.parse_arguments(parser, "movielens", RECIPES)

    data = read_data(arguments.ratings)
    print(
        f"{len(data.targets):,} ratings by {data.user_count:,} users of {data.movie_count:,} movies"
    )
    print(f"held-out RMSE of the mean alone {np.sqrt(np.mean(data.targets[data.test] ** 2)):.4f}")
    with training.connect(arguments) as client:
        model = Model(client, arguments.name, data, recipe.optimizer)
        for epoch, rmse in enumerate(train(model, data, recipe), 1):
            print(f"epoch {epoch}: held-out RMSE {rmse:.4f}", flush=True)


if __name__ == "__main__":
    with training.one_line_errors():
        main()
