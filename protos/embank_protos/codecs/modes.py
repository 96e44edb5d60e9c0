"""The two update modes, and their protobuf form."""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from embank_kernels.checks import as_count, as_finite
from embank_kernels.errors import InvalidArgument
from embank_protos.limits import MAX_TRAINERS
from embank_protos.v1 import table_pb2 as pb


@dataclass(frozen=True)
class Async:
    """The update mode in which each push is applied as it arrives. It is the default.

    Args:
        max_staleness: A shard drops, and counts, a gradient whose lookup is more than this many of
            its updates old. `None` drops nothing. A gradient that came from no lookup is never
            stale.

    Raises:
        InvalidArgument: `max_staleness` is negative or not an integer.
    """

    max_staleness: int | None = None

    def __post_init__(self) -> None:
        if self.max_staleness is not None:
            most = as_count("max_staleness", self.max_staleness, 0)
            object.__setattr__(self, "max_staleness", most)


@dataclass(frozen=True)
class Sync:
    """The update mode in which the trainers' pushes make one update together, step by step.

    A step ends when every rank has pushed or left, and `push` returns once its update is applied.
    Gradients are added in rank order, so a run repeats bit for bit. All ranks must push the same
    `Sync` tables in the same order.

    Args:
        trainers: The number of trainers, at most 65,536. They have ranks 0 to `trainers - 1`.
        reduce: Whether the update takes the mean or the sum of the gradients. The mean is over the
            ranks that pushed.
        timeout: The seconds after a step's first push at which the waiting ranks get `StepTimeout`.

    Raises:
        InvalidArgument: `trainers` is out of range, `reduce` is neither choice, or `timeout` is not
            a finite number above 0.
    """

    trainers: int
    reduce: Literal["mean", "sum"] = "mean"
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "trainers", as_count("trainers", self.trainers, 1, MAX_TRAINERS))
        if self.reduce not in ("mean", "sum"):
            raise InvalidArgument(f'reduce is {self.reduce!r}, but must be "mean" or "sum"')
        if as_finite("timeout", self.timeout) <= 0:
            raise InvalidArgument(f"timeout is {self.timeout}, but must be > 0")


Mode: TypeAlias = Async | Sync


def updates_differ(old: Mode, new: Mode) -> bool:
    """Whether the same pushes could make other updates. A timeout changes none."""
    if isinstance(old, Sync) and isinstance(new, Sync):
        return replace(old, timeout=new.timeout) != new
    return old != new


def encode_mode(mode: Mode) -> pb.UpdateMode:
    if isinstance(mode, Async):
        return pb.UpdateMode(asynchronous=pb.UpdateMode.Async(max_staleness=mode.max_staleness))
    if not isinstance(mode, Sync):
        raise InvalidArgument(f"update is {mode!r}, but must be embank.Async() or embank.Sync(n)")
    sync = pb.UpdateMode.Sync(
        trainers=mode.trainers, mean=mode.reduce == "mean", timeout_seconds=mode.timeout
    )
    return pb.UpdateMode(synchronous=sync)


def decode_mode(message: pb.UpdateMode) -> Mode:
    if message.HasField("synchronous"):
        sync = message.synchronous
        return Sync(sync.trainers, "mean" if sync.mean else "sum", sync.timeout_seconds)
    bounded = message.asynchronous.HasField("max_staleness")
    return Async(message.asynchronous.max_staleness if bounded else None)
