"""`Features.lookup` with a JAX array as its result, in the manner of `jax.vjp`."""

import jax
from jax.sharding import Sharding
from numpy.typing import ArrayLike, DTypeLike

from embank.changes.gradient import FeatureGradient
from embank.jax.tracing import refuse_tracing
from embank.lookups.features import FeatureLookup, Features, plan_of
from embank.tables.warning import warn
from embank_kernels.checks import as_floats
from embank_kernels.dtypes import FLOAT32, FLOAT64, Array, DType, float_type
from embank_kernels.errors import InvalidArgument

_ENABLE_X64 = 'jax.config.update("jax_enable_x64", True)'


class Backward:
    """The function that `lookup` returns. It turns the result's cotangent into gradients."""

    def __init__(self, found: FeatureLookup) -> None:
        self._found = found

    def __call__(self, cotangent: ArrayLike) -> FeatureGradient:
        """Compute the gradient of every table that is not frozen. It is yet to be pushed.

        Args:
            cotangent: The gradient of the loss with respect to the lookup's result, in the same
                shape and any float type. The call waits for JAX to compute it.

        Returns:
            A gradient for `client.push` or `client.push_async`.

        Raises:
            InvalidArgument: `cotangent` has a wrong shape or type, or JAX is tracing.
        """
        return self._found.gradient(self._on_host(cotangent))

    def input_gradient(self, cotangent: ArrayLike) -> jax.Array:
        """Compute the gradient of the lookup's `weights`.

        This reads the shards' current rows, so call it before pushing.

        Args:
            cotangent: The gradient of the loss with respect to the lookup's result.

        Returns:
            The gradient, shaped as `weights`. It is 0 at padding, and outside features that sum.

        Raises:
            InvalidArgument: The lookup had no weights, `cotangent` has a wrong shape or type, or
                JAX is tracing.
            NotFound: A table has been dropped.
        """
        return jax.numpy.asarray(self._found.input_gradient(self._on_host(cotangent)))

    def _on_host(self, cotangent: ArrayLike) -> Array:
        refuse_tracing(
            "the function that embank.jax.lookup returned",
            "return the cotangent from the transformed function, and pass it in afterwards",
        )
        found = self._found.values
        return as_floats("cotangent", cotangent, found.dtype, found.shape)


def lookup(
    features: Features,
    ids: ArrayLike,
    lengths: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: "jax.Device | Sharding | None" = None,
) -> tuple[jax.Array, Backward]:
    """Pool every feature's bags, in one round trip. Call it outside `jit`, `grad` and `vmap`.

    Args:
        features: What to look up.
        ids: As in `Features.lookup`. Keep 64-bit ids in NumPy: without `jax_enable_x64`, JAX cuts
            them to 32 bits. A JAX array that may have been cut gets a warning.
        lengths: As in `Features.lookup`.
        weights: As in `Features.lookup`.
        dtype: The result's float type. By default it is float32, or float64 if any table is.
            Without `jax_enable_x64`, float64 tables give float32, with a warning.
        device: A device or a sharding for the result, as `jax.device_put` takes.

    Returns:
        The pooled rows, `(batch, the sum of the features' dims)`, and a function that turns their
        cotangent into a gradient to push. `features.columns` has each feature's columns.

    Raises:
        InvalidArgument: JAX is tracing, `dtype` is not a float type that JAX has, or an argument is
            wrong as in `Features.lookup`.
        NotFound: A table has been dropped.
        Unavailable: A shard gave no answer.
    """
    refuse_tracing(
        "embank.jax.lookup",
        "look up first, pass the result in as an argument, and differentiate with respect to that",
    )
    if not isinstance(features, Features):
        raise InvalidArgument(
            f"features is {features!r}, but must be an embank.Features, "
            'such as embank.Features({"item": table})'
        )
    found = features.lookup(ids, lengths, weights)
    if not _has_64_bits():
        _warn_of_cut_ids(ids, found)
    values = found.values.astype(_result_type(dtype, found.values.dtype), copy=False)
    return jax.device_put(values, device), Backward(found)


def _has_64_bits() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(FLOAT64) == FLOAT64)


def _result_type(asked: DTypeLike | None, pooled: DType) -> DType:
    chosen = pooled if asked is None else float_type(asked)
    if chosen != FLOAT64 or _has_64_bits():
        return chosen
    if asked is not None:
        raise InvalidArgument(f"dtype is float64, which JAX has only after {_ENABLE_X64}")
    warn(
        f"a table is float64, but JAX rounds its rows to float32; call {_ENABLE_X64} to keep "
        'their precision, or pass dtype="float32"'
    )
    return FLOAT32


def _warn_of_cut_ids(ids: ArrayLike, found: FeatureLookup) -> None:
    """JAX drops the high bits when it makes the array, so that cannot be told from its values."""
    if not any(isinstance(part, jax.Array) for part in jax.tree.leaves(ids)):
        return
    for feature in plan_of(found).features:
        rows = feature.table.spec.rows
        if rows is None or rows > 2**31:
            warn(
                f"{feature.label}, takes 64-bit ids, but these came in a JAX array, which silently "
                f"cuts them to 32 bits; keep ids in NumPy, or call {_ENABLE_X64}"
            )
            return
