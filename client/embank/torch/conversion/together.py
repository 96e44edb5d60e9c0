"""`lookup_all`: many converted modules in one round trip."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from embank.lookups.pooling import PoolingMode
from embank.torch import feature_input, nested
from embank.torch.conversion.lookups import Feature, FeatureSet, look_up
from embank.torch.conversion.modules import (
    Converted,
    ConvertedEmbeddingBag,
    begin_forward,
    has_hooks,
)
from embank.torch.guards import not_compiled
from embank_kernels.errors import InvalidArgument

Arguments = tuple[Any, ...]
_MOST_SETS = 16

# By the first module, so that they go with the model. The inner keys hold no module.
_sets: "weakref.WeakKeyDictionary[Converted, dict[object, FeatureSet]]"
_sets = weakref.WeakKeyDictionary()


@not_compiled
def lookup_all(
    modules: Iterable[torch.nn.Module], inputs: Iterable[Tensor | Sequence[Tensor | None]]
) -> list[Tensor]:
    """Call each module on its input, with one round trip for all that are converted.

    The result equals `[module(ids) for module, ids in zip(modules, inputs)]`. Other modules, and
    those with hooks, are simply called, so a model that uses this also runs before `convert`.

    Args:
        modules: Modules such as those of a `ModuleList`. The converted ones have one client.
        inputs: For each module its ids, or a tuple of the arguments of its `forward`. A tensor
            gives its slices along the first dimension.

    Returns:
        Each module's output, in order.

    Raises:
        InvalidArgument: The numbers of modules and inputs differ, or a module refuses its input.
    """
    modules = list(modules)
    arguments = [tuple(own) if isinstance(own, tuple | list) else (own,) for own in inputs]
    if len(modules) != len(arguments):
        raise InvalidArgument(
            f"there are {len(modules)} modules and {len(arguments)} inputs, but each module needs "
            "one; pass ids shaped (batch, modules) as ids.T"
        )
    converted = {
        number: module
        for number, module in enumerate(modules)
        if isinstance(module, Converted) and not has_hooks(module)
    }
    outputs = {}
    if converted:
        found = _together(list(converted.values()), [arguments[number] for number in converted])
        outputs = dict(zip(converted, found, strict=True))
    return [
        outputs[number] if number in outputs else module(*arguments[number])
        for number, module in enumerate(modules)
    ]


def _together(modules: list[Converted], arguments: list[Arguments]) -> list[Tensor]:
    begin_forward(modules)
    pairs = list(zip(modules, arguments, strict=True))
    try:
        if (outputs := _as_one_batch(modules, arguments)) is not None:
            return outputs
    except InvalidArgument:
        for module, own in pairs:  # Their errors give the place within the module's own ids.
            module.need(*own)
        raise
    return look_up([module.need(*own) for module, own in pairs])


def _as_one_batch(modules: list[Converted], arguments: list[Arguments]) -> list[Tensor] | None:
    """`None` unless they have one batch size, and nothing that a batch of bags cannot express."""
    bags = []
    settings = []
    has_end = set()
    for module, own in zip(modules, arguments, strict=True):
        ids = own[0] if own else None
        if not isinstance(ids, Tensor) or nested.is_nested(ids):
            return None
        if isinstance(module, ConvertedEmbeddingBag):
            has_end.add(module.include_last_offset)
            bags.append(own)
            settings.append((cast(PoolingMode, module.mode), module.padding_idx))
        elif module.padding_idx is None and len(own) == 1:
            bags.append((ids.reshape(-1, 1),))
            settings.append(("sum", None))
        else:
            return None
    if len(has_end) > 1 or len({module.stand_in.device for module in modules}) > 1:
        return None
    flat = feature_input.from_bags(bags, [mode for mode, _ in settings], any(has_end))
    if flat is None:
        return None
    pooled = _feature_set(modules, settings).look_up(flat, is_split=True)
    outputs = []
    for module, own, values in zip(modules, arguments, pooled, strict=True):
        if own[0].dim() != 1 and not isinstance(module, ConvertedEmbeddingBag):
            values = values.view(*own[0].shape, values.shape[1])
        outputs.append(values.to(module.stand_in.dtype))
    return outputs


def _feature_set(
    modules: list[Converted], settings: list[tuple[PoolingMode, int | None]]
) -> FeatureSet:
    known = _sets.setdefault(modules[0], {})
    # A set keeps its stand-ins alive, so their ids stay theirs.
    key = (tuple([id(module.stand_in) for module in modules]), tuple(settings))
    if key not in known:
        if len(known) >= _MOST_SETS:
            known.clear()
        pairs = enumerate(zip(modules, settings, strict=True))
        known[key] = FeatureSet(
            [Feature(str(number), module.stand_in, *own) for number, (module, own) in pairs]
        )
    return known[key]
