"""Keeps calls to the shards out of JAX's transformations.

Looking for tracers among the arguments is not enough. With ids that the traced function closes
over, a lookup would succeed, and `jit` would compile that moment's rows in as constants.
"""

import jax
import jax.extend.core

from embank_kernels.errors import InvalidArgument

# It moved to `jax.extend.core`, and newer releases warn at the old place.
_HOME = jax.extend.core if hasattr(jax.extend.core, "get_opaque_trace_state") else jax.core


def _trace_state() -> object:
    return _HOME.get_opaque_trace_state(convention=None)


with jax.core.eval_context():
    _NOT_TRACING = _trace_state()


def refuse_tracing(call: str, instead: str) -> None:
    if _trace_state() != _NOT_TRACING:
        raise InvalidArgument(
            f"{call} was called under jit, grad, vmap or another JAX transformation, but it runs "
            f"on the host and cannot be traced; {instead}"
        )
