"""Noticing that a parent was frozen while the embank module in it goes on training.

PyTorch freezes a parent by visiting its parameters, of which an embank module has none, and calls
nothing of ours. Training the tables alone is also a fair wish. So the optimizer warns, unless the
module has been told what to do.
"""

import operator
import warnings
from collections.abc import Iterable, Iterator

from torch import nn

from embank.torch.holder import described
from embank.torch.module import TableModule, trains_by_default

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class FrozenParents:
    def __init__(self, roots: Iterable[nn.Module]) -> None:
        # For each embank module, the nearest of its parents that has parameters.
        self._parents = [pair for root in roots for pair in _with_parents(root, None)]
        parents = dict.fromkeys(parent for _, parent in self._parents)
        self._parameters = list({own for parent in parents for own in parent.parameters()})
        self._flags = [True] * len(self._parameters)

    def check(self) -> None:
        flags = list(map(_REQUIRES_GRAD, self._parameters))
        if flags == self._flags:
            return
        self._flags = flags
        for module, parent in list(self._parents):
            if trains_by_default(module) and not any(map(_REQUIRES_GRAD, parent.parameters())):
                self._parents.remove((module, parent))
                warnings.warn(
                    f"every parameter of a {type(parent).__name__} is frozen, but "
                    f"{described(module)} in it still trains, since freezing a parent does not "
                    "reach it. Call requires_grad_(False) on that module itself, or "
                    "requires_grad_(True) to keep training it",
                    stacklevel=1,
                )


def _with_parents(
    module: nn.Module, parent: nn.Module | None
) -> Iterator[tuple[TableModule[object], nn.Module]]:
    if isinstance(module, TableModule) and parent is not None:
        yield module, parent
    if next(module.parameters(), None) is not None:
        parent = module
    for child in module.children():
        yield from _with_parents(child, parent)
