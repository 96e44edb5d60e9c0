"""The arguments of `Features.lookup`, checked and copied."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from embank.lookups.feature_plan import FeaturePlan
from embank.sharding.out_of_memory import explains_out_of_memory
from embank_kernels.bags import MOST_ENTRIES
from embank_kernels.checks import as_array, as_floats, as_ids, first_where
from embank_kernels.cpu.batched.features import collect
from embank_kernels.dtypes import UINT64, Array
from embank_kernels.errors import InvalidArgument, about
from embank_kernels.offsets import running_totals
from embank_kernels.types import Spans


class FeatureBatch(NamedTuple):
    spans: Spans  # without the padding
    size: int  # bags for each feature
    shape: tuple[int, ...]  # of the ids as they were given
    weights: Array | None  # for each entry
    sources: Array  # With weights: where in the given ids, laid flat, each entry was.

    def weighted_entries(self, plan: FeaturePlan) -> Array:
        """Whether each entry is of a feature that sums."""
        bounds = self.spans.offsets[np.arange(len(plan.features) + 1) * self.size]
        return plan.takes_weights.repeat(np.diff(bounds))


class OutdatedPlan(Exception):
    """An id is outside a table as the plan has it, but that table has been replaced."""


def as_feature_batch(
    plan: FeaturePlan, ids: ArrayLike, lengths: ArrayLike | None, weights: ArrayLike | None
) -> FeatureBatch:
    # A uint64 that wraps to a negative id is outside any table with `rows`.
    given = as_ids("ids", ids, any_id=True)
    counts = None if lengths is None else as_ids("lengths", lengths)
    size = _batch_size(len(plan.features), given, counts)
    if max(given.size, size * len(plan.features)) > MOST_ENTRIES:
        raise InvalidArgument(f"one call takes at most {MOST_ENTRIES} ids, and as many bags")
    flat = given.reshape(-1)
    found = collect(plan.order, len(plan.kinds), flat, counts, size, weights is not None)
    if found is None:
        raise _fault(plan, _as_written(ids, given), counts, size)
    batch = FeatureBatch(found[0], size, given.shape, None, found[1])
    if weights is None:
        return batch
    factors = as_floats("weights", weights, plan.dtype, given.shape)
    kept = factors.reshape(-1)[batch.sources]
    if (
        not plan.takes_weights.all()
        and (wrong := (kept != 1) & ~batch.weighted_entries(plan)).any()
    ):
        marked = np.zeros(given.shape, bool)
        marked.reshape(-1)[batch.sources[wrong]] = True
        feature = plan.features[_feature_of(marked, counts, size)]
        message = (
            f"{first_where('weights', factors, marked)}, but must be 1 in mode {feature.mode!r}"
        )
        raise about(feature.label, InvalidArgument(message))
    return batch._replace(weights=kept)


@explains_out_of_memory
def copied_arguments(
    ids: ArrayLike, lengths: ArrayLike | None, weights: ArrayLike | None
) -> tuple[Array, Array | None, Array | None]:
    """Copy the arguments for a later `as_feature_batch`. It runs and compiles no kernel."""
    return (
        _as_written(ids, as_ids("ids", ids, any_id=True)).copy(),
        None if lengths is None else as_ids("lengths", lengths).copy(),
        None if weights is None else as_array("weights", weights).copy(),
    )


def _batch_size(features: int, ids: Array, lengths: Array | None) -> int:
    if lengths is None:
        if ids.ndim not in (2, 3) or len(ids) != features:
            raise InvalidArgument(
                f"ids has shape {ids.shape}, but without lengths it must have shape "
                f"({features}, batch) or ({features}, batch, length): one line for each feature"
            )
        return int(ids.shape[1])
    if ids.ndim != 1:
        raise InvalidArgument(f"ids has shape {ids.shape}, but with lengths it must be 1-D")
    is_flat = lengths.ndim == 1 and len(lengths) % features == 0
    if not is_flat and (lengths.ndim != 2 or len(lengths) != features):
        raise InvalidArgument(
            f"lengths has shape {lengths.shape}, but must have shape ({features}, batch), "
            "with one line for each feature, or be that laid flat"
        )
    return lengths.size // features


def _as_written(ids: ArrayLike, signed: Array) -> Array:
    """The ids in the caller's signedness, so that an error shows them as they were given."""
    return signed.view(UINT64) if as_array("ids", ids).dtype == UINT64 else signed


def _fault(plan: FeaturePlan, ids: Array, lengths: Array | None, size: int) -> Exception:
    """The error for a batch that the kernel refused. It finds the feature and the id to name."""
    if lengths is not None:
        if (negative := lengths < 0).any():
            feature = plan.features[int(negative.argmax()) // size]
            message = f"{first_where('lengths', lengths, negative)}, but must be >= 0"
            return about(feature.label, InvalidArgument(message))
        if (total := lengths.sum(dtype=object)) != len(ids):
            return InvalidArgument(f"lengths add up to {total}, but there are {len(ids)} ids")
    rows = plan.order.rows[plan.order.numbers.argsort()]
    limits = rows.repeat(np.diff(_bounds(ids.size, len(rows), lengths))).reshape(ids.shape)
    outside = (limits > 0) & ((ids < 0) | (ids >= limits))
    number = _feature_of(outside, lengths, size)
    feature = plan.features[number]
    if feature.table.has_other_rows_than(int(rows[number])):
        return OutdatedPlan()
    last = rows[number] - 1
    message = f"{first_where('ids', ids, outside)}, but the table has rows 0 to {last}"
    return about(feature.label, InvalidArgument(message))


def _bounds(entries: int, features: int, lengths: Array | None) -> Array:
    """Where each feature's ids start."""
    if lengths is None:
        return running_totals([entries // features] * features)
    return running_totals(lengths.reshape(features, -1).sum(axis=1))


def _feature_of(marked: Array, lengths: Array | None, size: int) -> int:
    """The feature of the first marked id."""
    features = len(marked) if lengths is None else lengths.size // size
    bounds = _bounds(marked.size, features, lengths)
    return int(bounds.searchsorted(marked.argmax(), "right")) - 1
