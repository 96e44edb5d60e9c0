"""Ways to bound a gradient before the rule sees it."""

from dataclasses import dataclass

from embank_kernels.checks import as_finite
from embank_kernels.errors import InvalidArgument


@dataclass(frozen=True)
class Clip:
    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", as_finite("limit", self.limit))
        if self.limit <= 0:
            raise InvalidArgument(f"{type(self).__name__}: limit is {self.limit}, but must be > 0")


class ClipByValue(Clip):
    """Clip each element of a row's summed gradient to `[-limit, limit]`."""


class ClipByNorm(Clip):
    """Scale one table's summed gradient in a push down to an L2 norm of `limit`."""


class ClipByGlobalNorm(Clip):
    """As `ClipByNorm`, with one norm over all the tables in the push that have this clip."""
