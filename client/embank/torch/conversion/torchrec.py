"""TorchRec's `EmbeddingBagCollection`, whose own `forward` makes a round trip for each feature.

TorchRec is never imported: a model that has such a collection has imported it already.
"""

import functools
import sys
from typing import Any, cast

import numpy as np
import torch

from embank.lookups.pooling import PoolingMode
from embank.torch import feature_input
from embank.torch.conversion.lookups import Feature, FeatureSet
from embank.torch.conversion.modules import Converted, begin_forward, has_hooks
from embank.torch.guards import not_compiled
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Init, Uniform

_MODULES = "torchrec.modules.embedding_modules"


def collections_in(model: torch.nn.Module) -> list[Any]:
    """Those that have TorchRec's own `forward`."""
    modules = sys.modules.get(_MODULES)
    if modules is None:
        return []
    kind = modules.EmbeddingBagCollection
    return [
        module
        for module in model.modules()
        if isinstance(module, kind) and type(module).forward is kind.forward
    ]


def first_values(model: torch.nn.Module) -> dict[torch.nn.Module, Init | None]:
    """How TorchRec would fill each of its modules, or `None` if by a function of the user's."""
    modules = sys.modules.get(_MODULES)
    if modules is None:
        return {}
    inits: dict[torch.nn.Module, Init | None] = {}
    for module in model.modules():
        parent: Any = module
        if isinstance(module, modules.EmbeddingBagCollection):
            children, configs = parent.embedding_bags, parent.embedding_bag_configs()
        elif isinstance(module, modules.EmbeddingCollection):
            children, configs = parent.embeddings, parent.embedding_configs()
        else:
            continue
        inits |= {children[config.name]: _init_of(config) for config in configs}
    return inits


def _init_of(config: Any) -> Init | None:
    fill = config.init_fn
    if not isinstance(fill, functools.partial) or fill.func is not torch.nn.init.uniform_:
        return None
    return Uniform(fill.keywords.get("a", 0.0), fill.keywords.get("b", 1.0))


def batch_lookups(collection: Any) -> None:
    """Give it one lookup for all its features, if all of its tables are converted."""
    bags = list(collection.embedding_bags.values())
    if all(isinstance(bag, Converted) for bag in bags):
        collection.forward = _Forward(collection)


class _Forward:
    def __init__(self, collection: Any) -> None:
        self._own_forward = collection.forward
        self._is_weighted = collection.is_weighted()
        self._bags = list(collection.embedding_bags.values())
        configs = collection.embedding_bag_configs()
        by_table = sys.modules[_MODULES].get_embedding_names_by_table
        self._names = [name for names in by_table(configs) for name in names]
        self._keys = tuple(key for config in configs for key in config.feature_names)
        bags = [collection.embedding_bags[c.name] for c in configs for _ in c.feature_names]
        self._dims = [bag.embedding_dim for bag in bags]
        self._features = FeatureSet(
            [
                Feature(name, bag.stand_in, cast(PoolingMode, bag.mode), bag.padding_idx)
                for name, bag in zip(self._names, bags, strict=True)
            ]
        )

    @not_compiled
    def __call__(self, features: Any) -> Any:
        is_plain = feature_input.is_jagged(features) and not features.variable_stride_per_key()  # type: ignore[attr-defined]
        if not is_plain or any(map(has_hooks, self._bags)):
            return self._own_forward(features)
        begin_forward(self._bags)
        if self._is_weighted and features.weights_or_none() is None:
            raise InvalidArgument("the collection is weighted, but its features have no weights")
        flat = feature_input.from_jagged(features, self._places(tuple(features.keys())))
        if not self._is_weighted:
            flat = flat._replace(weights=None, sources=[])
        (values,) = self._features.look_up(flat, is_split=False)
        keyed_tensor = sys.modules["torchrec.sparse.jagged_tensor"].KeyedTensor
        return keyed_tensor(keys=self._names, length_per_key=self._dims, values=values.float())

    def _places(self, keys: tuple[str, ...]) -> Array | None:
        if keys == self._keys:
            return None
        places = {key: place for place, key in enumerate(keys)}
        return np.array([places[key] for key in self._keys], INT64)  # A KeyError, as TorchRec's.
