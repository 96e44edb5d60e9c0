"""What a client knows of a table."""

from collections.abc import Callable

from embank_kernels.dtypes import DType
from embank_kernels.errors import InvalidArgument, NotFound
from embank_protos.codecs.modes import decode_mode, encode_mode
from embank_protos.codecs.specs import decode_spec, encode_spec
from embank_protos.v1 import table_pb2 as pb


class TableRef:
    """A table's id, spec and mode, shared by all of a client's handles to it.

    A load replaces a table by one with a new id and the same lineage. `refresh` follows it.
    """

    # Replaced whenever any table's id, mode or existence changes, as far as this process knows.
    # What is worked out from tables keeps it, and is worked out again once it differs.
    generation = object()

    def __init__(
        self, info: pb.TableInfo, shard_count: int, find: Callable[[str], pb.TableInfo | None]
    ) -> None:
        self.id = info.id
        self._every_shard = tuple(range(shard_count))
        self.shards = tuple(info.placement) or self._every_shard  # Those that hold its rows.
        self.lineage = info.lineage
        self.spec = decode_spec(info.spec)
        self.mode = decode_mode(info.mode)
        self.dropped = False  # By this client.
        self._find = find

    def as_info(self) -> pb.TableInfo:
        """What makes an equal `TableRef`."""
        return pb.TableInfo(
            id=self.id,  # Before all else: see `update`.
            lineage=self.lineage,
            spec=encode_spec(self.spec),
            mode=encode_mode(self.mode),
            placement=() if self.shards == self._every_shard else self.shards,
        )

    def check_alive(self) -> None:
        if self.dropped:
            raise NotFound(f"{self.spec.label} has been dropped")

    def check_suits(self, dim: int, compute_type: DType) -> None:
        """Refuse a lookup or a gradient from before a load that changed the width or the type."""
        if dim != self.spec.dim or compute_type != self.spec.compute_type:
            raise InvalidArgument(
                f"this was made for rows of {dim} {compute_type}, but a load has since made them "
                f"{self.spec.dim} {self.spec.compute_type}"
            )

    def update(self, info: pb.TableInfo) -> None:
        """The id is written last. So a thread that reads it first never pairs the new id with the
        old spec or shards, and with the old id it gets `NotFound` and tries again.
        """
        mode = decode_mode(info.mode)
        if (info.id, mode, False) == (self.id, self.mode, self.dropped):
            return
        if info.id != self.id:
            self.spec = decode_spec(info.spec)
            self.shards = tuple(info.placement) or self._every_shard
            self.id = info.id
        self.mode = mode
        self.dropped = False
        TableRef.generation = object()

    def mark_dropped(self) -> None:
        self.dropped = True
        TableRef.generation = object()

    def refresh(self) -> bool:
        """Ask the shards again. Returns whether a call built for the old table suits the new."""
        old = self.spec
        info = self._find(self.spec.name)
        if info is None or info.lineage != self.lineage:
            raise NotFound(f"{old.label} has been dropped") from None
        self.update(info)
        return (old.dim, old.rows, old.dtype) == (self.spec.dim, self.spec.rows, self.spec.dtype)
