"""The flags, the cluster and the batches that the training examples share."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

import embank
from delimited import BadFile


class Recipe(NamedTuple):
    optimizer: embank.optim.Optimizer
    batch: int | None  # None is all the examples at once.
    epochs: int

    def batches(self, examples: int, rng: np.random.Generator) -> list[np.ndarray]:
        """One epoch's batches, as positions of examples."""
        size = self.batch or examples
        return np.split(rng.permutation(examples), range(size, examples, size))


def parse_arguments(
    parser: argparse.ArgumentParser, name: str, recipes: Mapping[str, Recipe]
) -> tuple[argparse.Namespace, Recipe]:
    add = parser.add_argument
    first = next(iter(recipes))
    add("--optimizer", choices=recipes, default=first, help=f"the recipe (default: {first})")
    add("--batch", type=_positive, help="examples a step, in place of the recipe's")
    add("--epochs", type=_positive, help="in place of the recipe's")
    add("--addresses", metavar="A,B", help="a running cluster (default: start one on this machine)")
    add("--shards", type=_positive, default=2, help="of the cluster that is started (default: 2)")
    add("--name", default=name, help=f"what the tables' names start with (default: {name})")
    arguments = parser.parse_args()
    optimizer, batch, epochs = recipes[arguments.optimizer]
    return arguments, Recipe(optimizer, arguments.batch or batch, arguments.epochs or epochs)


@contextlib.contextmanager
def connect(arguments: argparse.Namespace) -> Iterator[embank.Client]:
    """A client of the cluster at --addresses, or of a local one that ends with the block."""
    with contextlib.ExitStack() as stack:
        addresses = arguments.addresses
        if addresses is None:
            addresses = stack.enter_context(embank.LocalCluster(arguments.shards)).addresses
        yield stack.enter_context(embank.connect(addresses))


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except embank.AlreadyExists as error:
        sys.exit(f"error: {error}; pass --name to train new tables beside it")
    except (BadFile, embank.Error) as error:
        sys.exit(f"error: {error}")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
