"""The base class by which a model's tables are found."""

import abc
from collections.abc import Iterable
from typing import NoReturn

import torch

from embank.tables.open_table import OpenTable
from embank_kernels.errors import InvalidArgument

PLAIN_MODEL = (
    "Make a plain model for that: replace the module by its to_torch(), or load a converted "
    "model's state_dict() into one that was not converted"
)


class TableHolder(torch.nn.Module, abc.ABC):
    """A module whose rows live on the shards."""

    @abc.abstractmethod
    def _held_tables(self) -> Iterable[OpenTable]:
        """The tables that this module reads, without those of its children."""

    def __prepare_scriptable__(self) -> NoReturn:
        raise InvalidArgument(
            f"torch.jit.script cannot compile {described(self)}, whose rows are on the shards. "
            f"{PLAIN_MODEL}"
        )


def tables_in(model: torch.nn.Module) -> list[OpenTable]:
    """Each table once, in the model's order."""
    holders = [module for module in model.modules() if isinstance(module, TableHolder)]
    tables = [table for holder in holders for table in holder._held_tables()]  # noqa: SLF001
    return list({table.ref: table for table in tables}.values())


def described(module: torch.nn.Module) -> str:
    """For messages, such as "the Embedding on table 'items'"."""
    name = type(module).__name__
    tables = tables_in(module)
    if not tables:
        return f"the {name}"
    others = f" and {len(tables) - 1} more" if len(tables) > 1 else ""
    return f"the {name} on {tables[0].spec.label}{others}"
