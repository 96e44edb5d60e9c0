"""A collection's input, a dict or a `KeyedJaggedTensor`, laid out as `Features.lookup` takes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
import torch
from torch import Tensor

from embank.torch import nested
from embank.torch.arrays import device_of, to_host
from embank_kernels.checks import as_flag, as_floats, as_ids, first_where
from embank_kernels.dtypes import FLOAT64, INT64, Array
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.offsets import even_offsets, running_totals


class KeyedJagged(Protocol):
    """What is used of TorchRec's `KeyedJaggedTensor`."""

    def keys(self) -> Sequence[str]: ...
    def values(self) -> Tensor: ...
    def lengths(self) -> Tensor: ...
    def weights_or_none(self) -> Tensor | None: ...


class WeightSource(NamedTuple):
    """A tensor of weights that wants a gradient."""

    tensor: Tensor
    start: int  # Where it lies among the weights of the whole input.
    feature: int | None  # The number of the feature that it weighs, or `None` for all.
    picked: Array | None = None  # Which of its elements are used, in order, if not all.


class FlatInput(NamedTuple):
    ids: Array
    lengths: Array  # (features, batch)
    weights: Array | None
    sources: list[WeightSource]
    device: torch.device


def is_jagged(given: object) -> TypeGuard[KeyedJagged]:
    methods = ("keys", "values", "lengths", "weights_or_none")
    return all(callable(getattr(given, name, None)) for name in methods)


def check_mapping(given: object, of: str) -> None:
    if not isinstance(given, Mapping):
        raise InvalidArgument(
            f"features is a {type(given).__name__}, but must be a dict of {of}, "
            "or a KeyedJaggedTensor"
        )


def matched(keys: Sequence[str], features: Sequence[str]) -> dict[str, int]:
    """For each feature that is among the keys, its place there. They are in the features' order."""
    places = {key: place for place, key in enumerate(keys)}
    found = {name: places[name] for name in features if name in places}
    if not found:
        raise InvalidArgument(
            f"the KeyedJaggedTensor has the keys {list(keys)}, but needs at least one of "
            f"{', '.join(map(repr, features))}"
        )
    for place, key in enumerate(keys):
        if key in found and found[key] != place:
            raise InvalidArgument(f"the KeyedJaggedTensor has the key {key!r} more than once")
    return found


def from_jagged(given: KeyedJagged, places: Array | None) -> FlatInput:
    """`places` picks keys, in a new order. `None` takes them all as they are."""
    is_variable = getattr(given, "variable_stride_per_key", None)
    if is_variable and is_variable():
        raise InvalidArgument(
            "the KeyedJaggedTensor has a variable stride for each key, but all keys must have one "
            "batch size; pass features of different batch sizes as a dict"
        )
    keys = given.keys()
    values = given.values()
    weights = given.weights_or_none()
    ids = as_ids("values", to_host(values), any_id=True)
    lengths = _checked_lengths(keys, ids, as_ids("lengths", to_host(given.lengths())))
    factors = to_host(weights)
    if factors is not None and factors.shape != ids.shape:
        raise InvalidArgument(f"weights has shape {factors.shape}, but must have shape {ids.shape}")
    entries = None
    if places is not None:
        entries = _entries_of(lengths, places)
        ids, lengths = ids[entries], lengths[places]
        factors = None if factors is None else factors[entries]
    sources = [WeightSource(weights, 0, None, entries)] if _wants_gradient(weights) else []
    return FlatInput(ids, lengths, factors, sources, device_of(values))


def _checked_lengths(keys: Sequence[str], ids: Array, lengths: Array) -> Array:
    if ids.ndim != 1:
        raise InvalidArgument(f"values has shape {ids.shape}, but must be 1-D")
    if lengths.size % len(keys):
        raise InvalidArgument(
            f"there are {lengths.size} lengths, but must be as many for each of {len(keys)} keys"
        )
    size = lengths.size // len(keys)
    if (negative := lengths < 0).any():
        fault = InvalidArgument(f"{first_where('lengths', lengths, negative)}, but must be >= 0")
        raise about(f"feature {keys[int(negative.argmax()) // size]!r}", fault)
    if lengths.max(initial=0) > len(ids) or lengths.sum() != len(ids):
        total = lengths.sum(dtype=object)
        raise InvalidArgument(f"lengths add up to {total}, but there are {len(ids)} values")
    return lengths.reshape(len(keys), size)


def _entries_of(lengths: Array, places: Array) -> Array:
    """Where the ids of those keys lie."""
    counts = lengths.sum(axis=1)
    starts = running_totals(counts)
    new_starts = running_totals(counts[places])
    shifts = (starts[places] - new_starts[:-1]).repeat(counts[places])
    entries: Array = np.arange(len(shifts)) + shifts
    return entries


def _wants_gradient(weights: object) -> TypeGuard[Tensor]:
    return isinstance(weights, Tensor) and weights.requires_grad


def bag_arguments(given: object, include_last_offset: bool = False) -> tuple[Any, Any, Any]:
    """One feature's ids, offsets and weights."""
    parts = [given] if isinstance(given, Tensor) else given
    if not isinstance(parts, tuple | list) or not 1 <= len(parts) <= 3:
        raise InvalidArgument("it must be (ids, offsets) or (ids, offsets, weights)")
    ids, offsets, weights = (*parts, None, None)[:3]
    if nested.is_nested(ids):
        return nested.flat_bags(ids, offsets, weights, include_last_offset)
    return ids, offsets, weights


def from_bags(
    features: Sequence[object], modes: Sequence[str], include_last_offset: bool
) -> FlatInput | None:
    """`None` if the features differ in batch size or in device, or their bags are malformed."""
    has_end = as_flag("include_last_offset", include_last_offset)
    arguments = [bag_arguments(given, has_end) for given in features]
    devices = {device_of(ids) for ids, _, _ in arguments}
    ids = [as_ids("ids", to_host(own), any_id=True) for own, _, _ in arguments]
    lengths = _lengths_of(ids, [offsets for _, offsets, _ in arguments], has_end)
    if lengths is None or len(devices) > 1:
        return None
    flat = np.concatenate(ids, axis=None)
    weighted = {number: own for number, (_, _, own) in enumerate(arguments) if own is not None}
    if not weighted:
        return FlatInput(flat, lengths, None, [], devices.pop())
    weights = np.ones(len(flat))
    sources = []
    starts = running_totals(lengths.sum(axis=1)).tolist()
    for number, own in weighted.items():
        if modes[number] != "sum":
            return None
        checked = as_floats("weights", to_host(own), FLOAT64, ids[number].shape)
        weights[starts[number] : starts[number + 1]] = checked.reshape(-1)
        if _wants_gradient(own):
            sources.append(WeightSource(own, starts[number], number))
    return FlatInput(flat, lengths, weights, sources, devices.pop())


def _lengths_of(ids: list[Array], offsets: list[Any], has_end: bool) -> Array | None:
    lines = []
    for own, given in zip(ids, offsets, strict=True):
        if own.ndim == 2 and given is None:
            line = even_offsets(*own.shape)
            lines.append(line if has_end else line[:-1])
        elif own.ndim == 1 and given is not None:
            lines.append(as_ids("offsets", to_host(given)))
        else:
            return None
    if lines[0].ndim != 1 or len({line.shape for line in lines}) > 1:
        return None
    ends = np.array([own.size for own in ids], INT64)
    bounds = np.array(lines) if has_end else np.column_stack([np.array(lines), ends])
    if not bounds.size or bounds[:, 0].any() or (bounds[:, -1] != ends).any():
        return None
    return None if (bounds[:, 1:] < bounds[:, :-1]).any() else np.diff(bounds)
