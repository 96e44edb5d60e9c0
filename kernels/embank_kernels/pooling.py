"""EmbeddingBag on plain arrays, forward and backward."""

from typing import Any

from embank_kernels.bags import Batch, as_batch, check_mode, entry_weights
from embank_kernels.checks import as_array, as_floats
from embank_kernels.device import Device, device_of
from embank_kernels.dtypes import FLOATS, Array, compute_type, is_float
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import pooling_term, sorted_rows


def embedding_bag(
    weight: Any,
    ids: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Array:
    """Pool rows of `weight` in bags, as `torch.nn.functional.embedding_bag` does.

    Returns `(bags, dim)` in the type of `weight`. Half-precision rows are summed in float32.
    """
    device = device_of(weight, ids, offsets, per_sample_weights)
    rows, batch, weights = _checked(
        device, weight, ids, offsets, mode, per_sample_weights, padding_idx, include_last_offset
    )
    if mode == "max":
        pooled, _ = device.pool_max(rows, batch.ids, batch.offsets)
    else:
        pooled = device.pool(rows, batch.ids, batch.offsets, weights, mode == "mean")
    return device.cast(pooled, rows.dtype)


def embedding_bag_backward(
    grad_output: Any,
    weight: Any,
    ids: Any,
    offsets: Any = None,
    *,
    mode: str = "mean",
    per_sample_weights: Any = None,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> tuple[Array, Array]:
    """The gradient of `weight`: the sorted, distinct ids in the bags, and a summed row for each.

    The rows are float64 for a float64 `weight`, and float32 otherwise.
    """
    device = device_of(grad_output, weight, ids, offsets, per_sample_weights)
    rows, batch, weights = _checked(
        device, weight, ids, offsets, mode, per_sample_weights, padding_idx, include_last_offset
    )
    shape = (batch.bags, rows.shape[1])
    values = as_floats("grad_output", grad_output, compute_type(rows.dtype), shape, device.xp)
    winners = device.pool_max(rows, batch.ids, batch.offsets)[1] if mode == "max" else None
    return sorted_rows(device, pooling_term(batch, values, mode, weights, winners))


def _checked(
    device: Device,
    weight: Any,
    ids: Any,
    offsets: Any,
    mode: str,
    per_sample_weights: Any,
    padding_idx: int | None,
    include_last_offset: bool,
) -> tuple[Array, Batch, Array | None]:
    check_mode(mode, per_sample_weights is not None)
    rows = as_array("weight", weight, device.xp)
    if not rows.dtype.isnative:
        rows = rows.astype(rows.dtype.newbyteorder("="))
    if rows.ndim != 2 or not rows.shape[1] or not is_float(rows.dtype):
        raise InvalidArgument(
            f"weight is {rows.dtype} of shape {rows.shape}, "
            f"but must be 2-D, with columns, and one of {', '.join(FLOATS)}"
        )
    batch = as_batch(device, ids, offsets, len(rows), padding_idx, include_last_offset)
    weights = entry_weights(device, batch, per_sample_weights, compute_type(rows.dtype))
    return device.xp.ascontiguousarray(rows), batch, weights
