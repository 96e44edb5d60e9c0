"""EmbeddingBag on plain arrays, forward and backward."""

from typing import Literal

from numpy.typing import ArrayLike

from embank_kernels.backends import device_of
from embank_kernels.bags import MOST_ENTRIES, as_batch, check_mode, entry_weights, padding_id
from embank_kernels.checks import as_array, as_flag, as_floats, as_ids
from embank_kernels.device import Device
from embank_kernels.dtypes import FLOATS, Array, compute_type, is_float
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import pooling_term, sorted_rows


def embedding_bag(
    weight: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Literal["sum", "mean", "max"] = "mean",
    per_sample_weights: ArrayLike | None = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Array:
    """Pool rows of `weight` in bags, as `torch.nn.functional.embedding_bag` does.

    The arrays are NumPy's or CuPy's, all on one device. Half-precision rows are summed in float32.

    Args:
        weight: The table, `(rows, dim)`, in float32, float64, float16 or bfloat16.
        ids: Integers from 0 to `rows - 1`: 2-D with one bag a line, or 1-D with `offsets`.
        offsets: Where each bag starts in 1-D `ids`. They begin at 0 and never decrease.
        mode: How a bag's rows are combined.
        per_sample_weights: A factor for each id, in the shape of `ids`. Only with `mode="sum"`.
        padding_idx: An id that is left out of every bag, and of the count that a mean divides by. A
            negative one counts from the end of the table.
        include_last_offset: Whether `offsets` has one more element, the number of ids.

    Returns:
        A new `(bags, dim)` array in the type of `weight`. An empty bag gives zeros.

    Raises:
        InvalidArgument: An id is outside the table, the offsets do not describe bags of `ids`, an
            argument has the wrong shape or type, or the arrays are on different devices.

    Example:
        >>> weight = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
        >>> embedding_bag(weight, ids=[0, 1, 2], offsets=[0, 2], mode="sum").tolist()
        [[4.0, 6.0], [5.0, 6.0]]
    """
    device = device_of(weight, ids, offsets, per_sample_weights)
    check_mode(mode, per_sample_weights is not None)
    rows = _as_rows(device, weight)
    pooled = _in_one_pass(
        device, rows, ids, offsets, mode, per_sample_weights, padding_idx, include_last_offset
    )
    if pooled is not None:
        return pooled
    batch = as_batch(device, ids, offsets, len(rows), padding_idx, include_last_offset)
    weights = entry_weights(device, batch, per_sample_weights, compute_type(rows.dtype))
    if mode == "max":
        pooled, _ = device.pool_max(rows, batch.ids, batch.offsets)
    else:
        pooled = device.pool(rows, batch.ids, batch.offsets, weights, mode == "mean")
    return device.cast(pooled, rows.dtype)


def embedding_bag_backward(
    grad_output: ArrayLike,
    weight: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    mode: Literal["sum", "mean", "max"] = "mean",
    per_sample_weights: ArrayLike | None = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> tuple[Array, Array]:
    """Compute the gradient of `embedding_bag` with respect to `weight`, as sparse rows.

    Args:
        grad_output: The gradient of the pooled result, `(bags, dim)`.
        weight: The table of the forward call. Its values matter only with `mode="max"`.
        ids: As in the forward call.
        offsets: As in the forward call.
        mode: As in the forward call.
        per_sample_weights: As in the forward call. They get no gradient.
        padding_idx: As in the forward call. That row gets no gradient.
        include_last_offset: As in the forward call.

    Returns:
        The sorted, distinct ids in the bags, and the summed gradient of each one's row. The rows
        are float64 for a float64 `weight`, and float32 otherwise.

    Raises:
        InvalidArgument: `grad_output` has the wrong shape or type, or `embedding_bag` would refuse
            the other arguments.

    Example:
        >>> weight = [[1.0], [2.0], [3.0]]
        >>> ids, rows = embedding_bag_backward([[1.0]], weight, [[2, 0, 2]], mode="sum")
        >>> ids.tolist(), rows.tolist()
        ([0, 2], [[1.0], [2.0]])
    """
    device = device_of(grad_output, weight, ids, offsets, per_sample_weights)
    check_mode(mode, per_sample_weights is not None)
    rows = _as_rows(device, weight)
    batch = as_batch(device, ids, offsets, len(rows), padding_idx, include_last_offset)
    weights = entry_weights(device, batch, per_sample_weights, compute_type(rows.dtype))
    shape = (batch.bags, rows.shape[1])
    values = as_floats("grad_output", grad_output, compute_type(rows.dtype), shape, device.xp)
    winners = device.pool_max(rows, batch.ids, batch.offsets)[1] if mode == "max" else None
    return sorted_rows(device, pooling_term(batch, values, mode, weights, winners))


def _as_rows(device: Device, weight: ArrayLike) -> Array:
    rows = as_array("weight", weight, device.xp)
    if not rows.dtype.isnative:
        rows = rows.astype(rows.dtype.newbyteorder("="))
    if rows.ndim != 2 or not rows.shape[1] or not is_float(rows.dtype):
        raise InvalidArgument(
            f"weight is {rows.dtype} of shape {rows.shape}, "
            f"but must be 2-D, with columns, and one of {', '.join(FLOATS)}"
        )
    return rows if rows.flags.c_contiguous else rows.copy()


def _in_one_pass(
    device: Device,
    rows: Array,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    mode: str,
    weights: ArrayLike | None,
    padding_idx: int | None,
    include_last_offset: bool,
) -> Array | None:
    """The fast path: one kernel that validates the bags while it pools them.

    Returns `None` if the device has no such kernel or the input is invalid. The caller then falls
    back to `as_batch`, which says what is wrong.
    """
    xp = device.xp
    last_given = as_flag("include_last_offset", include_last_offset)
    ids = as_ids("ids", ids, xp)
    if offsets is None:
        bags = len(ids) if ids.ndim == 2 else 0
    else:
        offsets = as_ids("offsets", offsets, xp)
        bags = len(offsets) - int(last_given) if ids.ndim == offsets.ndim == 1 else 0
    if bags < 1 or ids.size > MOST_ENTRIES:
        return None
    if weights is not None:
        weights = as_floats("per_sample_weights", weights, compute_type(rows.dtype), ids.shape, xp)
    padding = None if padding_idx is None else padding_id(padding_idx, len(rows))
    return device.check_and_pool(rows, ids, offsets, bags, mode, weights, padding)
