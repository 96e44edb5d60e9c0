"""Classify texts by the mean of their words' rows, with the whole model on an embank cluster.

A text is a bag of its words and adjacent pairs. A linear layer turns the bag's mean into a score
for each class.
"""

import argparse
import itertools
import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

import embank
import training
from delimited import BadFile, Column, read_columns
from embank import init, optim
from training import Recipe

DIM = 64
RECIPES = {
    # The decay suits a loss that is summed over the batch. With a mean it would drown the gradient.
    "rprop": Recipe(optim.Rprop(weight_decay=0.1), batch=None, epochs=50),
    "rprop-minibatch": Recipe(optim.Rprop.minibatch(), batch=1024, epochs=20),
    "adagrad": Recipe(optim.Adagrad(lr=0.1), batch=256, epochs=10),
}
Integers = NDArray[np.int64]


def features(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    # Chinese and Japanese put no spaces between words, so each character counts as one.
    text = re.sub(r"[\u3040-\u30ff\u4e00-\u9fff]", r" \g<0> ", text)
    words = re.findall(r"(?:[^\W_]|')+", text)
    return words + [" ".join(pair) for pair in itertools.pairwise(words)]


def read_examples(
    path: str, arguments: argparse.Namespace
) -> tuple[list[list[str]], NDArray[np.str_]]:
    """Each text's features, and its class."""
    columns = {
        "text": Column((arguments.text_column,), features),
        "class": Column(tuple(arguments.class_column or ["category", "label", "class"])),
    }
    values = read_columns(path, columns)
    return values["text"], np.array(values["class"])


def as_bags(texts: list[Integers]) -> tuple[Integers, Integers]:
    """The ids and offsets that `embedding_bag` takes."""
    sizes = np.array([len(ids) for ids in texts])
    return np.concatenate(texts), np.cumsum(sizes) - sizes


class Model:
    def __init__(
        self,
        client: embank.Client,
        name: str,
        rows: int,
        classes: int,
        optimizer: optim.Optimizer,
        rng: np.random.Generator,
    ) -> None:
        self.client = client
        self.words = client.create_table(
            f"{name}/words",
            rows=rows,
            dim=DIM,
            init=init.Normal(std=0.1),
            optimizer=optimizer,
            exist_ok=False,
        )
        first = rng.normal(0, 0.1, (DIM, classes)).astype(np.float32)
        self.linear = client.create_parameter(f"{name}/linear", first, optimizer=optimizer)

    def predict(self, texts: list[Integers]) -> Integers:
        bags = self.words.embedding_bag(*as_bags(texts), mode="mean")
        return (bags.values @ self.linear.read()).argmax(axis=1)

    def step(self, texts: list[Integers], labels: Integers) -> None:
        """One update on the cross-entropy, summed over the batch."""
        bags, weight = self.words.embedding_bag(*as_bags(texts), mode="mean"), self.linear.read()
        scores = bags.values @ weight
        error = np.exp(scores - scores.max(axis=1, keepdims=True))
        error /= error.sum(axis=1, keepdims=True)
        error[np.arange(len(labels)), labels] -= 1
        self.client.push(
            bags.gradient(error @ weight.T), self.linear.gradient(bags.values.T @ error)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a CSV file with a column of texts and one of classes")
    parser.add_argument("test", help="another, to measure the accuracy on")
    parser.add_argument("--text-column", metavar="NAME", default="text", help="default: text")
    parser.add_argument(
        "--class-column", metavar="NAME", nargs=1, help="default: category, label or class"
    )
    arguments, recipe = training.parse_arguments(parser, "text_classifier", RECIPES)

    train_texts, train_classes = read_examples(arguments.train, arguments)
    test_texts, test_classes = read_examples(arguments.test, arguments)
    classes, labels = np.unique(train_classes, return_inverse=True)
    if unseen := sorted(set(test_classes.tolist()) - set(classes.tolist())):
        raise BadFile(f"{arguments.test}: class {unseen[0]!r} has no example in {arguments.train}")
    vocabulary = dict.fromkeys(itertools.chain(*train_texts))
    ids = {feature: i for i, feature in enumerate(vocabulary)}
    if not ids:
        raise BadFile(f"{arguments.train}: the column {arguments.text_column} holds no words")
    train, test = (
        [np.array([ids[feature] for feature in text if feature in ids], np.int64) for text in texts]
        for texts in (train_texts, test_texts)
    )
    print(f"{len(train):,} texts in {len(classes):,} classes, with {len(ids):,} words and pairs")

    rng = np.random.default_rng(0)
    with training.connect(arguments) as client:
        model = Model(client, arguments.name, len(ids), len(classes), recipe.optimizer, rng)
        for epoch in range(1, recipe.epochs + 1):
            for batch in recipe.batches(len(train), rng):
                model.step([train[i] for i in batch], labels[batch])
            accuracy = np.mean(classes[model.predict(test)] == test_classes)
            print(f"epoch {epoch}: held-out accuracy {accuracy:.4f}", flush=True)


if __name__ == "__main__":
    with training.one_line_errors():
        main()
