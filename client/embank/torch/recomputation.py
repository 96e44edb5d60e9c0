"""Noticing that activation checkpointing has looked up other rows than the forward pass did.

It runs a forward pass again during `backward()`, and takes for granted that the weights are the
same. With one trainer, or under `Sync`, they are. Under `Async`, other trainers update them, and
the gradients then belong to activations that the loss never saw.
"""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch

from embank.lookups.features import FeatureLookup
from embank.lookups.query import Lookup
from embank.torch.holder import described
from embank.torch.internals import backward_pass


def is_recomputing() -> bool:
    return backward_pass() != -1


class Recomputations:
    """Compares a module's recomputed lookup with its last one that was not recomputed."""

    def __init__(self) -> None:
        # By what was looked up: for each shard, its count of updates of the table, or of each span.
        self._seen: dict[Hashable, Mapping[int, Any]] = {}
        self._has_warned = False

    def __deepcopy__(self, memo: object) -> "Recomputations":
        return Recomputations()

    def check(self, module: torch.nn.Module, key: Hashable, lookup: Lookup | FeatureLookup) -> None:
        seen = (lookup if isinstance(lookup, Lookup) else lookup._backward)._seen  # noqa: SLF001
        if backward_pass() == -1:
            self._seen[key] = seen
        elif not self._has_warned and _is_later(seen, self._seen.get(key, {})):
            self._has_warned = True
            warnings.warn(
                f"activation checkpointing ran {described(module)} again, but the table has been "
                "updated since the forward pass, so the gradients come from other rows than the "
                "loss did. Look the rows up outside the checkpointed function, or use Sync",
                stacklevel=1,
            )


def _is_later(now: Mapping[int, Any], then: Mapping[int, Any]) -> bool:
    """A count is -1 for a span that has no id on that shard."""
    return any(
        np.shape(now[shard]) == np.shape(then[shard])
        and np.any((now[shard] > then[shard]) & (then[shard] >= 0))
        for shard in now.keys() & then.keys()
    )
