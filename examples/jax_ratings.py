"""Predict ratings in JAX, with the users' and movies' rows on an embank cluster.

    python examples/jax_ratings.py ratings.csv

A prediction is the mean rating, plus the product of the user's and the movie's rows, plus a linear
layer on both, which stays in JAX. A tenth of the ratings is held out to measure the error.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import embank
import embank.jax
import training
from movielens import read_data

DIM = 16
PENALTY = 0.05
HEAD_LR = 0.1
RECIPES = {"soft-rprop": training.Recipe(embank.optim.SoftRprop(), batch=1024, epochs=10)}


def predict(head: jax.Array, rows: jax.Array) -> jax.Array:
    return (rows[:, :DIM] * rows[:, DIM:]).sum(axis=1) + rows @ head


def loss_of(head: jax.Array, rows: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((predict(head, rows) - targets) ** 2 / 2 + PENALTY * (rows**2).sum(axis=1))


@jax.jit
def step(head: jax.Array, rows: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The new head, and the cotangent of the rows."""
    d_head, d_rows = jax.grad(loss_of, argnums=(0, 1))(head, rows, targets)
    return head - HEAD_LR * d_head, d_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    arguments, recipe = training.parse_arguments(parser, "jax_ratings", RECIPES)
    data = read_data(arguments.ratings)
    ids = np.stack([data.users, data.movies])
    options = {"dim": DIM, "init": embank.init.Normal(std=0.1), "optimizer": recipe.optimizer}

    with training.connect(arguments) as client:
        tables = {
            name: client.create_table(f"{arguments.name}/{name}", exist_ok=False, **options)
            for name in ("user", "movie")
        }
        features = embank.Features(tables)
        head = jnp.full(2 * DIM, 0.1)
        rng = np.random.default_rng(0)
        for epoch in range(1, recipe.epochs + 1):
            for batch in recipe.batches(len(data.train), rng):
                chosen = data.train[batch]
                rows, backward = embank.jax.lookup(features, ids[:, chosen])
                head, d_rows = step(head, rows, data.targets[chosen])
                client.push(backward(d_rows))
            rows, _ = embank.jax.lookup(features, ids[:, data.test])
            rmse = jnp.sqrt(jnp.mean((predict(head, rows) - data.targets[data.test]) ** 2))
            print(f"epoch {epoch}: held-out RMSE {rmse:.4f}", flush=True)


if __name__ == "__main__":
    with training.one_line_errors():
        main()
