"""Tables in a JAX model. Lookups and pushes run on the host, around a step that JAX compiles."""

try:
    import jax  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"embank.jax needs JAX, which cannot be imported ({error}); pip install 'embank[jax]'"
    ) from error

from embank.jax.pooling import Backward, lookup

__all__ = ["Backward", "lookup"]
