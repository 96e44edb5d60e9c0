"""Classify texts by the mean of their words' rows, with the whole model on an embank cluster.

A text is a bag of its words and adjacent pairs. A linear layer turns the bag's mean into a score
for each class.
"""

import argparse
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import embank
import training
from delimited import BadFile, Column, read_columns
from embank import init, optim
from training import Recipe
from words import features, folded, pieces

DIM = 64
CLASS_COLUMNS = ("category", "label", "class")
RECIPES = {
    # The decay suits a loss that is summed over the batch. With a mean it would drown the gradient.
    "rprop": Recipe(optim.Rprop(weight_decay=0.1), batch=None, epochs=50),
    "rprop-minibatch": Recipe(optim.Rprop.minibatch(), batch=1024, epochs=20),
    "soft-rprop": Recipe(optim.SoftRprop(), batch=256, epochs=10),
    "adagrad": Recipe(optim.Adagrad(lr=0.1), batch=256, epochs=10),
}
Integers = NDArray[np.int64]


class Texts(NamedTuple):
    bags: list[Integers]  # The ids of each text's features.
    labels: Integers


class Data(NamedTuple):
    train: Texts
    test: Texts
    feature_count: int
    class_count: int


def bag_of(text: str) -> list[str]:
    found = features(text)
    return found + [piece for feature in found for piece in pieces(feature)]


def class_name(text: str) -> str:
    """Without differences of Unicode form or spacing, or the `.0` that pandas gives a number."""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return re.sub(r"^([-+]?[0-9]+)[.,]00?$", r"\1", name)


def warn_of_like_names(path: str, names: Iterable[str]) -> None:
    """Case may be all that tells two classes apart, as with letters, or it may be a slip."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(folded(name), name)) != name:
            print(f"warning: {path}: {first!r} and {name!r} are two classes", file=sys.stderr)


def read_data(
    train_path: str,
    test_path: str,
    text_column: str = "text",
    class_column: Sequence[str] = CLASS_COLUMNS,
) -> Data:
    """Number the features and classes of the training file. Other features are left out."""
    columns = {
        "text": Column((text_column,), bag_of, may_be_empty=True),
        "class": Column(tuple(class_column), class_name),
    }
    train, test = read_columns(train_path, columns), read_columns(test_path, columns)
    labels = {name: label for label, name in enumerate(sorted(set(train["class"])))}
    warn_of_like_names(train_path, labels)
    if unseen := sorted(set(test["class"]) - labels.keys()):
        raise BadFile(f"{test_path}: class {unseen[0]!r} has no example in {train_path}")
    vocabulary = dict.fromkeys(itertools.chain(*train["text"]))
    ids = {feature: i for i, feature in enumerate(vocabulary)}
    if not ids:
        raise BadFile(f"{train_path}: the column {text_column} holds no words")

    def numbered(file: dict[str, list[Any]]) -> Texts:
        bags = [[ids[feature] for feature in text if feature in ids] for text in file["text"]]
        return Texts(
            [np.array(bag, np.int64) for bag in bags],
            np.array([labels[name] for name in file["class"]]),
        )

    return Data(numbered(train), numbered(test), len(ids), len(labels))


def as_bags(texts: list[Integers]) -> tuple[Integers, Integers]:
    """The ids and offsets that `embedding_bag` takes."""
    sizes = np.array([len(ids) for ids in texts])
    return np.concatenate(texts), np.cumsum(sizes) - sizes


class Model:
    def __init__(
        self,
        client: embank.Client,
        name: str,
        data: Data,
        optimizer: optim.Optimizer,
        rng: np.random.Generator,
    ) -> None:
        self.client = client
        self.words = client.create_table(
            f"{name}/words",
            rows=data.feature_count,
            dim=DIM,
            init=init.Normal(std=0.1),
            optimizer=optimizer,
            exist_ok=False,
        )
        first = rng.normal(0, 0.1, (DIM, data.class_count)).astype(np.float32)
        self.linear = client.create_parameter(f"{name}/linear", first, optimizer=optimizer)

    def predict(self, texts: list[Integers]) -> Integers:
        bags = self.words.embedding_bag(*as_bags(texts), mode="mean")
        return (bags.values @ self.linear.read()).argmax(axis=1)

    def step(self, texts: list[Integers], labels: Integers) -> None:
        """One update on the cross-entropy, summed over the batch."""
        bags = self.words.embedding_bag(*as_bags(texts), mode="mean")
        weight = self.linear.read()
        scores = bags.values @ weight
        error = np.exp(scores - scores.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        self.client.push(
            bags.gradient(error @ weight.T), self.linear.gradient(bags.values.T @ error)
        )


def train(model: Model, data: Data, recipe: Recipe, rng: np.random.Generator) -> Iterator[float]:
    """Yields the held-out accuracy after each epoch."""
    bags, labels = data.train
    for _ in range(recipe.epochs):
        for batch in recipe.batches(len(bags), rng):
            model.step([bags[i] for i in batch], labels[batch])
        yield float(np.mean(model.predict(data.test.bags) == data.test.labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a CSV file with a column of texts and one of classes")
    parser.add_argument("test", help="another, to measure the accuracy on")
    parser.add_argument("--text-column", metavar="NAME", default="text", help="default: text")
    parser.add_argument(
        "--class-column", metavar="NAME", nargs=1, help="default: category, label or class"
    )
    arguments, recipe = training.parse_arguments(parser, "text_classifier", RECIPES)

    class_column = arguments.class_column or CLASS_COLUMNS
    data = read_data(arguments.train, arguments.test, arguments.text_column, class_column)
    print(
        f"{len(data.train.bags):,} texts in {data.class_count:,} classes, "
        f"with {data.feature_count:,} words and pairs"
    )
    rng = np.random.default_rng(0)
    with training.connect(arguments) as client:
        model = Model(client, arguments.name, data, recipe.optimizer, rng)
        for epoch, accuracy in enumerate(train(model, data, recipe, rng), 1):
            print(f"epoch {epoch}: held-out accuracy {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    with training.one_line_errors():
        main()
