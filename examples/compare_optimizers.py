"""Compare optimizers at several batch sizes, on the models of movielens.py and text_classifier.py.

    python examples/compare_optimizers.py ratings.csv train.csv test.csv

It prints the table of docs/optimizers.md: the held-out RMSE of the ratings, and the held-out
accuracy on the texts, after the last epoch. Every run has the same seeds.
"""

import argparse
from collections.abc import Iterable

import numpy as np

import embank
import movielens
import text_classifier
import training
from embank import optim
from training import Recipe

OPTIMIZERS = {
    "soft-rprop": ("SoftRprop()", optim.SoftRprop()),
    "adagrad": ("Adagrad(lr=0.1)", optim.Adagrad(lr=0.1)),
    "rprop-minibatch": ("Rprop.minibatch()", optim.Rprop.minibatch()),
    "rprop": ("Rprop()", optim.Rprop()),
}
EPOCHS = {64: 10, 256: 10, 4096: 20}  # By the size of a batch.


def final_score(client: embank.Client, scores: Iterable[float]) -> float:
    """Train to the end, and empty the cluster for the next run."""
    *_, last = scores
    for name in client.tables() + client.parameters():
        client.drop_table(name)
    return last


def rmse(client: embank.Client, data: movielens.Data, recipe: Recipe, std: float = 0.1) -> float:
    model = movielens.Model(client, "ratings", data, recipe.optimizer, std)
    return final_score(client, movielens.train(model, data, recipe))


def accuracy(client: embank.Client, data: text_classifier.Data, recipe: Recipe) -> float:
    rng = np.random.default_rng(0)
    model = text_classifier.Model(client, "texts", data, recipe.optimizer, rng)
    return final_score(client, text_classifier.train(model, data, recipe, rng))


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ratings", help="such as MovieLens's ratings.csv")
    parser.add_argument("train", help="texts and their classes, such as Banking77's train.csv")
    parser.add_argument("test", help="others, such as its test.csv")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_files(parser)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--batches", nargs="+", type=int, choices=EPOCHS, default=list(EPOCHS))
    arguments = parser.parse_args()
    ratings = movielens.read_data(arguments.ratings)
    texts = text_classifier.read_data(arguments.train, arguments.test)

    batches = arguments.batches
    titles = [f"{score}, {batch:,}" for score in ("RMSE", "accuracy") for batch in batches]
    print_header("optimizer", *titles)
    with embank.LocalCluster(1) as cluster, embank.connect(cluster.addresses) as client:
        for label, optimizer in map(OPTIMIZERS.get, arguments.optimizers):
            recipes = [Recipe(optimizer, batch, EPOCHS[batch]) for batch in batches]
            scores = [rmse(client, ratings, recipe) for recipe in recipes]
            scores += [accuracy(client, texts, recipe) for recipe in recipes]
            print_row(f"`{label}`", *(f"{score:.4f}" for score in scores))


if __name__ == "__main__":
    with training.one_line_errors():
        main()
