"""Ways to bound a gradient before the rule sees it."""

from dataclasses import dataclass

from embank_kernels.checks import as_finite
from embank_kernels.errors import InvalidArgument


@dataclass(frozen=True)
class Clip:
    """The base of the clips that an optimizer takes as `grad_clip`."""

    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", as_finite("limit", self.limit))
        if self.limit <= 0:
            raise InvalidArgument(f"{type(self).__name__}: limit is {self.limit}, but must be > 0")


class ClipByValue(Clip):
    """Clip each element of a row's summed gradient to `[-limit, limit]`.

    Args:
        limit: The largest magnitude of an element.

    Raises:
        InvalidArgument: `limit` is not a finite number above 0.

    Example:
        >>> from embank_kernels.optim import SGD
        >>> SGD(lr=0.1, grad_clip=ClipByValue(1.0)).grad_clip
        ClipByValue(limit=1.0)
    """


class ClipByNorm(Clip):
    """Scale one table's summed gradient in a push down to an L2 norm of at most `limit`.

    The client takes the norm, so under `Sync` each trainer's push is clipped by itself.

    Pascanu, Mikolov and Bengio, 2013: "On the Difficulty of Training Recurrent Neural Networks".

    Args:
        limit: The largest norm.

    Raises:
        InvalidArgument: `limit` is not a finite number above 0.

    Example:
        >>> from embank_kernels.optim import SGD
        >>> SGD(lr=0.1, grad_clip=ClipByNorm(1.0)).grad_clip
        ClipByNorm(limit=1.0)
    """


class ClipByGlobalNorm(Clip):
    """As `ClipByNorm`, with one norm over all the tables in the push that have this clip.

    Args:
        limit: The largest norm of those tables' gradients together.

    Raises:
        InvalidArgument: `limit` is not a finite number above 0.

    Example:
        >>> from embank_kernels.optim import SGD
        >>> SGD(lr=0.1, grad_clip=ClipByGlobalNorm(1.0)).grad_clip
        ClipByGlobalNorm(limit=1.0)
    """
