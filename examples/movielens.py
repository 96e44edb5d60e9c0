"""Predict ratings by matrix factorisation, with the factors and biases on an embank cluster.

A prediction is the mean rating, plus the user's and the movie's bias, plus the product of their
factors. A tenth of the ratings is held out to measure the error.
"""

import argparse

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
    "adagrad": Recipe(optim.Adagrad(lr=0.1), batch=1024, epochs=10),
}
Integers = NDArray[np.int64]
Floats = NDArray[np.float32]


class Model:
    def __init__(
        self, client: embank.Client, name: str, users: int, movies: int, optimizer: optim.Optimizer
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
            create("user_factors", users, FACTORS, init.Normal(std=0.1)),
            create("movie_factors", movies, FACTORS, init.Normal(std=0.1)),
            create("user_biases", users, 1, init.Constant(0.0)),
            create("movie_biases", movies, 1, init.Constant(0.0)),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    arguments, recipe = training.parse_arguments(parser, "movielens", RECIPES)

    data = read_ratings(arguments.ratings)
    count = len(data.ratings)
    if count < 10:
        raise BadFile(f"{arguments.ratings}: {count} ratings, but holding a tenth out takes 10")
    user_ids, users = np.unique(data.users, return_inverse=True)
    movie_ids, movies = np.unique(data.movies, return_inverse=True)
    test, train = np.split(np.random.RandomState(0).permutation(count), [count // 10])
    targets = data.ratings - data.ratings[train].mean()
    print(f"{count:,} ratings by {len(user_ids):,} users of {len(movie_ids):,} movies")
    print(f"held-out RMSE of the mean alone {np.sqrt(np.mean(targets[test] ** 2)):.4f}")

    rng = np.random.default_rng(0)
    with training.connect(arguments) as client:
        model = Model(client, arguments.name, len(user_ids), len(movie_ids), recipe.optimizer)
        for epoch in range(1, recipe.epochs + 1):
            for batch in recipe.batches(len(train), rng):
                chosen = train[batch]
                model.step(users[chosen], movies[chosen], targets[chosen])
            predictions, _ = model.forward(users[test], movies[test])
            rmse = np.sqrt(np.mean((predictions - targets[test]) ** 2))
            print(f"epoch {epoch}: held-out RMSE {rmse:.4f}", flush=True)


if __name__ == "__main__":
    with training.one_line_errors():
        main()
