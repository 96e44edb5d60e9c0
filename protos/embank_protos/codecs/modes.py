"""The two update modes, and their protobuf form."""

from dataclasses import dataclass
from typing import TypeAlias

from embank_kernels.checks import as_finite, as_integer
from embank_kernels.errors import InvalidArgument
from embank_protos.limits import MAX_TRAINERS
from embank_protos.v1 import table_pb2 as pb


@dataclass(frozen=True)
class Async:
    """Each push is an update.

    With `max_staleness=n`, a shard drops and counts a gradient whose lookup is more than `n` of its
    updates old.
    """

    max_staleness: int | None = None

    def __post_init__(self) -> None:
        if self.max_staleness is not None:
            as_integer("max_staleness", self.max_staleness, 0)


@dataclass(frozen=True)
class Sync:
    """One update for each step, made when ranks 0 to `trainers - 1` have pushed or left.

    The update is on the `"mean"` or the `"sum"` of their gradients. Ranks that have waited
    `timeout` seconds for the others get `StepTimeout`.
    """

    trainers: int
    reduce: str = "mean"
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        as_integer("trainers", self.trainers, 1, MAX_TRAINERS)
        if self.reduce not in ("mean", "sum"):
            raise InvalidArgument(f'reduce is {self.reduce!r}, but must be "mean" or "sum"')
        if as_finite("timeout", self.timeout) <= 0:
            raise InvalidArgument(f"timeout is {self.timeout}, but must be > 0")


Mode: TypeAlias = Async | Sync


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
