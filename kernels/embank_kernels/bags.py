"""A batch of bags: from the forms that callers write to the one that kernels take."""

from typing import Any, NamedTuple

import numpy as np

from embank_kernels.checks import (
    as_any_id,
    as_flag,
    as_floats,
    as_ids,
    as_integer,
    check_ids,
    first_where,
)
from embank_kernels.device import Device
from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.errors import InvalidArgument
from embank_kernels.offsets import even_offsets
from embank_kernels.types import Survey

MODES = ("sum", "mean", "max")
MOST_ENTRIES = 2**31 - 1  # Winners are int32.


class Batch(NamedTuple):
    """Checked bags with the padding taken out."""

    ids: Array  # int64 (entries,)
    offsets: Array  # int64 (bags + 1,)
    shape: tuple[int, ...]  # of the ids as they were given
    kept: Array | None = None  # where in the given ids, laid flat, each entry was

    @property
    def bags(self) -> int:
        return len(self.offsets) - 1

    def per_entry(self, values: Array) -> Array:
        """From one value for each given id to one for each entry."""
        flat = values.reshape(-1)
        return flat if self.kept is None else flat[self.kept]

    def per_id(self, values: Array) -> Array:
        """The reverse of `per_entry`, on the host, with zeros at padding."""
        if self.kept is None:
            return values.reshape(self.shape)
        spread = np.zeros(self.shape, values.dtype)
        spread.reshape(-1)[self.kept] = values
        return spread


def as_batch(
    device: Device,
    ids: Any,
    offsets: Any,
    rows: int | None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    copy: bool = False,
) -> Batch:
    """Check bags as `torch.nn.functional.embedding_bag` takes them, for a table of `rows` rows."""
    xp = device.xp
    given = as_ids("ids", ids, xp, copy, any_id=rows is None)
    if given.size > MOST_ENTRIES:
        raise InvalidArgument(f"there are {given.size} ids, but one call takes {MOST_ENTRIES}")
    flat = given.reshape(-1)
    bounds = _bounds(device, given, offsets, as_flag("include_last_offset", include_last_offset))
    survey = device.survey(flat, bounds)
    check_offsets(bounds, survey, len(flat))
    check_ids(given, survey.lowest, survey.highest, rows)
    if padding_idx is None:
        return Batch(flat, bounds, given.shape)
    kept = xp.flatnonzero(flat != padding_id(padding_idx, rows))
    return Batch(flat[kept], xp.searchsorted(kept, bounds), given.shape, kept)


def check_offsets(offsets: Array, survey: Survey, entries: int) -> None:
    """Refuse `bags + 1` offsets that do not run from 0 to `entries` without decreasing."""
    if survey.first_offset != 0:
        raise InvalidArgument(f"offsets[0] is {survey.first_offset}, but must be 0")
    if survey.shortest >= 0 and survey.last_offset == entries:
        return
    if bool((beyond := offsets > entries).any()):
        raise InvalidArgument(
            f"{first_where('offsets', offsets, beyond)}, but there are only {entries} ids"
        )
    if survey.shortest < 0:
        place = int((offsets[1:] < offsets[:-1]).argmax()) + 1
        raise InvalidArgument(
            f"offsets[{place}] is {offsets[place]} after {offsets[place - 1]}, "
            "but offsets must not decrease"
        )
    raise InvalidArgument(
        f"offsets[{len(offsets) - 1}] is {survey.last_offset}, but with include_last_offset "
        f"the last offset must be the number of ids, {entries}"
    )


def check_mode(mode: str, weighted: bool) -> None:
    if not isinstance(mode, str) or mode not in MODES:
        raise InvalidArgument(f"mode is {mode!r}, but must be one of {', '.join(MODES)}")
    if weighted and mode != "sum":
        raise InvalidArgument(f'per_sample_weights needs mode "sum", but mode is "{mode}"')


def entry_weights(device: Device, batch: Batch, weights: Any, dtype: DType) -> Array | None:
    """`per_sample_weights` as a new array with one value for each entry."""
    if weights is None:
        return None
    given = as_floats("per_sample_weights", weights, dtype, batch.shape, device.xp, copy=True)
    return batch.per_entry(given)


def _bounds(device: Device, ids: Array, offsets: Any, include_last_offset: bool) -> Array:
    """A new array of `bags + 1` offsets, not yet checked."""
    xp = device.xp
    if ids.ndim == 2:
        if offsets is not None:
            raise InvalidArgument("2-D ids hold one bag a line, so offsets must be None")
        return xp.asarray(even_offsets(*ids.shape))  # type: ignore[no-any-return]
    if ids.ndim != 1:
        raise InvalidArgument(f"ids has shape {ids.shape}, but must be 1-D or 2-D")
    if offsets is None:
        raise InvalidArgument("1-D ids need offsets to say where each bag starts")
    starts = as_ids("offsets", offsets, xp, copy=include_last_offset)
    if starts.ndim != 1:
        raise InvalidArgument(f"offsets has shape {starts.shape}, but must be 1-D")
    if not len(starts) and len(ids):
        raise InvalidArgument(f"there are {len(ids)} ids, but no offsets to make bags of them")
    if include_last_offset:
        if not len(starts):
            raise InvalidArgument("offsets is empty, but include_last_offset needs at least one")
        return starts
    bounds: Array = xp.empty(len(starts) + 1, INT64)
    bounds[:-1] = starts
    bounds[-1] = len(ids)
    return bounds


def padding_id(padding_idx: int, rows: int | None) -> int:
    if rows is None:
        return as_any_id("padding_idx", padding_idx)
    return as_integer("padding_idx", padding_idx, -rows, rows - 1) % rows
