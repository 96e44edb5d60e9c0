"""Modules that look up many features, each in its own table, in one round trip."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from embank.lookups import features as batched
from embank.lookups.pooling import Bags, PoolingMode, Rows
from embank.table import Table
from embank.torch import feature_input, nested
from embank.torch.arrays import device_of, to_host
from embank.torch.feature_autograd import Columns, Pooled, tracked_features
from embank.torch.feature_input import FlatInput, KeyedJagged
from embank.torch.guards import check_forward, not_compiled
from embank.torch.module import Features, Need, Plan, Prefetched, TableModule
from embank.torch.recomputation import Recomputations
from embank_kernels.bags import check_mode
from embank_kernels.checks import as_flag
from embank_kernels.dtypes import INT64
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.offsets import running_totals

T = TypeVar("T")
_MOST_SELECTIONS = 64


class _Collection(TableModule[dict[str, Tensor]]):
    def __init__(self, tables: Mapping[str, Table]) -> None:
        if not isinstance(tables, Mapping) or not tables:
            raise InvalidArgument(f"tables is {tables!r}, but must map features to tables")
        super().__init__(tables.values())
        self._features = list(tables)
        for collector in self._collectors:
            self._session.check_own(collector.open_table.ref)

    @property
    def tables(self) -> dict[str, Table]:
        """Each feature's table."""
        pairs = zip(self._features, self._collectors, strict=True)
        return {feature: collector.table for feature, collector in pairs}

    def extra_repr(self) -> str:
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return str({feature: table.name for feature, table in self.tables.items()})

    def _plan_each(
        self, features: Mapping[str, Any], need: Callable[[str, Table, Any], Need]
    ) -> Plan[dict[str, Tensor]]:
        """A query for each feature."""
        tables = self.tables
        names = list(features)
        needs = []
        for name, given in features.items():
            try:
                if name not in tables:
                    raise InvalidArgument(f"it is not one of {', '.join(map(repr, tables))}")
                needs.append(need(name, tables[name], given))
            except Error as error:
                raise about(f"feature {name!r}", error) from None
        return needs, lambda *results: dict(zip(names, results, strict=True))


class EmbeddingCollection(_Collection):
    """An `Embedding` for each feature, all looked up in one round trip.

    Args:
        tables: Each feature's table, all from one client. Features may share a table.

    Raises:
        InvalidArgument: `tables` is empty or holds anything but one client's tables.
    """

    def forward(
        self, features: Mapping[str, Tensor] | KeyedJagged | Prefetched
    ) -> dict[str, Tensor]:
        """Look up the rows of some or all of the features.

        Args:
            features: For each feature, ids of any shape. Or a `KeyedJaggedTensor`, whose other
                keys and whose weights are ignored. Or the result of `prefetch`.

        Returns:
            For each given feature, a tensor shaped `ids.shape + (dim,)`, in its table's type and on
            the device of its ids. The ids of a `KeyedJaggedTensor` are 1-D, bag after bag.

        Raises:
            InvalidArgument: A feature of a dict is unknown, or `Embedding` would refuse its ids.
                A `KeyedJaggedTensor` has none of the features, or has variable strides.
        """
        return self._forward(features)

    def _plan(self, features: Any) -> Plan[dict[str, Tensor]]:
        if not feature_input.is_jagged(features):
            feature_input.check_mapping(features, "ids")
            return self._plan_dict(features)
        places = feature_input.matched(features.keys(), self._features)
        flat = feature_input.from_jagged(features, None)
        starts = running_totals(flat.lengths.sum(axis=1))
        ids = {name: flat.ids[starts[place] : starts[place + 1]] for name, place in places.items()}
        return self._plan_each(ids, lambda _, table, own: Need(Rows(table, own), flat.device))

    def _plan_dict(self, features: Mapping[str, Any]) -> Plan[dict[str, Tensor]]:
        nests: dict[str, Callable[[Tensor], Tensor]] = {}

        def need(name: str, table: Table, ids: Any) -> Need:
            if nested.is_nested(ids):
                ids, nests[name] = nested.flat_ids(ids)
            return Need(Rows(table, to_host(ids)), device_of(ids))

        needs, by_name = self._plan_each(features, need)

        def finish(*results: Tensor) -> dict[str, Tensor]:
            rows = by_name(*results)
            return rows | {name: nest(rows[name]) for name, nest in nests.items()}

        return needs, finish


class _Selection:
    """The features that an input with these keys has, in the collection's order."""

    def __init__(self, collection: "EmbeddingBagCollection", keys: tuple[str, ...]) -> None:
        tables = collection.tables
        places = feature_input.matched(keys, list(tables))
        self.names = tuple(places)
        self.places = None if self.names == keys else np.array(list(places.values()), INT64)
        self.modes = [_mode_of(collection.mode, name) for name in places]
        self.features = batched.Features(
            {name: tables[name] for name in places},
            mode=dict(zip(places, self.modes, strict=True)),
            padding_idx={name: _setting_of(collection.padding_idx, name) for name in places},
        )
        self.recomputations = Recomputations()
        self._columns: Columns | None = None

    def columns_of(self, found: batched.FeatureLookup) -> Columns:
        plan = batched.plan_of(found)
        columns = self._columns
        if columns is None or columns.plan is not plan:  # A load may have changed a table.
            columns = self._columns = Columns(plan)
        return columns


class _Selections:
    """A collection's cache of `_Selection`s. It is emptied when the settings change."""

    def __init__(self) -> None:
        self._settings: tuple[object, ...] = ()
        self._by_keys: dict[tuple[str, ...], _Selection] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return type(self)()

    def of(self, collection: "EmbeddingBagCollection", keys: tuple[str, ...]) -> _Selection:
        settings = (collection.mode, collection.padding_idx)
        if settings != self._settings or len(self._by_keys) > _MOST_SELECTIONS:
            self._settings = tuple(map(_copied, settings))
            self._by_keys = {}
        if (selection := self._by_keys.get(keys)) is None:
            selection = self._by_keys[keys] = _Selection(collection, keys)
        return selection


class _Found(NamedTuple):
    """The result of a lookup through `Features`."""

    lookup: batched.FeatureLookup
    selection: _Selection
    input: FlatInput
    order: tuple[str, ...]  # Of the dict that `forward` returns.


class EmbeddingBagCollection(_Collection):
    """An `EmbeddingBag` for each feature, all looked up in one round trip.

    Args:
        tables: Each feature's table, all from one client. Features may share a table.
        mode: How a bag's rows are pooled: "sum", "mean" or "max". A mapping gives one for every
            feature.
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`. A mapping gives one for some of the features.
        include_last_offset: Whether the `offsets` in a dict have one more element, the number of
            ids.

    Raises:
        InvalidArgument: `tables` is empty or holds anything but one client's tables, a mapping
            names an unknown feature or lacks a mode, or a value is out of range.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        *,
        mode: PoolingMode | Mapping[str, PoolingMode] = "sum",
        padding_idx: int | Mapping[str, int | None] | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(tables)
        if not isinstance(mode, Mapping):
            check_mode(mode, weighted=False)
        batched.Features(tables, mode=mode, padding_idx=padding_idx)  # It checks the settings.
        self.mode = _copied(mode)
        self.padding_idx = _copied(padding_idx)
        self.include_last_offset = as_flag("include_last_offset", include_last_offset)
        self._selections = _Selections()

    @not_compiled
    def forward(self, features: Features | KeyedJagged | Prefetched) -> dict[str, Tensor]:
        """Pool the bags of some or all of the features.

        Args:
            features: For each feature, `(ids, offsets)`, `(ids, offsets, weights)`, or 2-D or
                jagged ids alone. Or a `KeyedJaggedTensor`: its keys may come in any order, those
                that are not features are ignored, and its weights must be 1 in a feature that does
                not sum. Or the result of `prefetch`.

        Returns:
            For each given feature, a tensor shaped `(bags, dim)`, in its table's type and on the
            device of its ids. They are in a dict's order, or for a `KeyedJaggedTensor` in that of
            `tables`.

        Raises:
            InvalidArgument: A feature of a dict is unknown, or `EmbeddingBag` would refuse its
                arguments. A `KeyedJaggedTensor` has none of the features, or has variable strides.
        """
        found = self._look_up(features)
        if not isinstance(found, _Found):
            return found
        pooled = dict(zip(found.selection.names, self._tensors(found, True), strict=True))
        return {name: pooled[name] for name in found.order}

    @not_compiled
    def concatenated(self, features: Features | KeyedJagged | Prefetched) -> Tensor:
        """Pool as `forward` does, into one tensor with one autograd node.

        With a `KeyedJaggedTensor`, it makes no Python call for each feature. As a method other than
        `forward`, it does not run the module's hooks.

        Args:
            features: As in `forward`: at least one feature, and all of one batch size.

        Returns:
            A tensor shaped `(batch, the sum of the given features' dims)`. Its columns are in the
            order of `tables`, whatever that of `features`. Its type is the tables', promoted as by
            `torch.cat` if they differ.

        Raises:
            InvalidArgument: As in `forward`, or there is no feature, or batch sizes differ.
        """
        found = self._look_up(features)
        if isinstance(found, _Found):
            return self._tensors(found, False)[0]
        sizes = {name: len(pooled) for name, pooled in found.items()}
        if len(set(sizes.values())) != 1:
            raise InvalidArgument(
                f"the features' batch sizes are {sizes}, but concatenated needs at least one "
                "feature, and one size for all"
            )
        parts = [found[name] for name in self._features if name in found]
        return torch.cat([part.to(parts[0].device) for part in parts], dim=1)

    def extra_repr(self) -> str:
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _look_up(self, features: Any) -> _Found | dict[str, Tensor]:
        check_forward(self, self._trains)
        if isinstance(features, Prefetched):
            found: _Found | dict[str, Tensor] = self._finish_prefetched(features)
            return found
        return self._start(features, is_ahead=False)()

    def _prefetch(self, features: Any) -> Callable[[], object]:
        return self._start(features, is_ahead=True)

    def _start(self, features: Any, is_ahead: bool) -> Callable[[], _Found | dict[str, Tensor]]:
        """Start a lookup, as one batch if it can be. Returns the function that finishes it."""
        if feature_input.is_jagged(features):
            selection = self._selections.of(self, tuple(features.keys()))
            flat = feature_input.from_jagged(features, selection.places)
            return _start_together(selection, flat, selection.names, is_ahead)
        feature_input.check_mapping(features, "(ids, offsets)")
        try:
            if features and features.keys() <= set(self._features):
                order = tuple(features)
                selection = self._selections.of(self, order)
                bags = [features[name] for name in selection.names]
                if joined := feature_input.from_bags(
                    bags, selection.modes, self.include_last_offset
                ):
                    return _start_together(selection, joined, order, is_ahead)
        except InvalidArgument:
            self._plan(features)  # Its error gives the place within the feature's own ids.
            raise
        if is_ahead:
            return self._run_ahead(self._plan(features))
        return lambda: self._forward(features)

    def _tensors(self, found: _Found, is_split: bool) -> list[Tensor]:
        found.selection.recomputations.check(self, None, found.lookup)
        columns = found.selection.columns_of(found.lookup)
        pooled = Pooled(found.lookup, columns, found.input.device, is_split)
        collectors = self._collector_set if self._requires_grad else None
        return list(tracked_features(pooled, collectors, found.input.sources))

    def _plan(self, features: Features) -> Plan[dict[str, Tensor]]:
        """For features that cannot be one batch, since they differ in size or in device."""
        return self._plan_each(features, self._need)

    def _need(self, name: str, table: Table, given: object) -> Need:
        ids, offsets, weights = feature_input.bag_arguments(given, self.include_last_offset)
        bags = Bags(
            table,
            to_host(ids),
            to_host(offsets),
            mode=_mode_of(self.mode, name),
            per_sample_weights=to_host(weights),
            padding_idx=_setting_of(self.padding_idx, name),
            include_last_offset=self.include_last_offset,
        )
        return Need(bags, device_of(ids), weights)


def _start_together(
    selection: _Selection, flat: FlatInput, order: tuple[str, ...], is_ahead: bool
) -> Callable[[], _Found]:
    if is_ahead:
        future = selection.features.lookup_async(flat.ids, flat.lengths, flat.weights)
        return lambda: _Found(future.result(), selection, flat, order)
    lookup = selection.features.lookup(flat.ids, flat.lengths, flat.weights)
    return lambda: _Found(lookup, selection, flat, order)


def _setting_of(setting: T | Mapping[str, T], name: str) -> T | None:
    return setting.get(name) if isinstance(setting, Mapping) else setting


def _mode_of(mode: PoolingMode | Mapping[str, PoolingMode], name: str) -> PoolingMode:
    return mode[name] if isinstance(mode, Mapping) else mode


def _copied(setting: T) -> T:
    return dict(setting) if isinstance(setting, Mapping) else setting  # type: ignore[return-value]
