"""Batches of many features, as dicts and as jagged tensors."""

import pytest
import torch


class Jagged:
    """A stand-in for TorchRec's `KeyedJaggedTensor`."""

    def __init__(self, keys, values, lengths, weights=None, stride_per_key_per_rank=None):
        self._keys, self._values, self._lengths, self._weights = keys, values, lengths, weights
        self._is_variable = stride_per_key_per_rank is not None

    def keys(self):
        return self._keys

    def values(self):
        return self._values

    def lengths(self):
        return self._lengths

    def weights_or_none(self):
        return self._weights

    def variable_stride_per_key(self):
        return self._is_variable


def jagged_class(kind):
    return pytest.importorskip("torchrec").KeyedJaggedTensor if kind == "torchrec" else Jagged


def random_bags(names, rows, size=5, device="cpu"):
    """`{name: (ids, offsets)}`, with bags of 0 to 3 ids."""
    bags = {}
    for name in names:
        lengths = torch.randint(4, (size,), device=device)
        ids = torch.randint(rows, (int(lengths.sum()),), device=device)
        bags[name] = ids, lengths.cumsum(0) - lengths
    return bags


def as_jagged(bags, kind="stand-in", weights=None):
    lengths = [ends.diff(append=ends.new_tensor([len(ids)])) for ids, ends in bags.values()]
    values = torch.cat([ids for ids, _ in bags.values()])
    return jagged_class(kind)(
        keys=list(bags), values=values, lengths=torch.cat(lengths).int(), weights=weights
    )
