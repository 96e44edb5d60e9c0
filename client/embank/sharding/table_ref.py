"""What a client knows of a table."""

import contextlib
import time
from collections.abc import Callable, Set
from typing import Self

from embank.rpc.deadline import CURRENT, Deadline
from embank_kernels.dtypes import DType
from embank_kernels.errors import Error, InvalidArgument, NotFound
from embank_protos.codecs.modes import decode_mode, encode_mode
from embank_protos.codecs.specs import decode_spec, encode_spec
from embank_protos.codecs.status import Moved
from embank_protos.v1 import table_pb2 as pb

_SECONDS_TO_LOOK_AGAIN = 1.0


class Replaced(NotFound):
    """A call was made for a table that a rename has since replaced."""


class TableRef:
    """A table's id, spec and mode, shared by all of a client's handles to it.

    A load or a rename replaces a table by one with a new id and the same lineage. `refresh` follows
    it. After a load it counts as the same table. After a rename it is another, so whatever outlasts
    a lookup keeps the id that it was made for, and `check_not_replaced` refuses it.

    A move to other shards also gives it a new id, but it stays the very same table: `identity`.
    """

    # Replaced whenever any table's id, mode or existence changes, as far as this process knows.
    # What is worked out from tables keeps it, and is worked out again once it differs.
    generation = object()

    def __init__(
        self,
        info: pb.TableInfo,
        shard_count: int,
        find: Callable[[str], tuple[pb.TableInfo, int] | None],
        ready_ids: Callable[[], Set[int]] = frozenset,
    ) -> None:
        """`find` gives a name's table and the number of shards, and `ready_ids` the ids of all
        tables that are known to need no `find`.
        """
        self.id = self.identity = info.id
        self._ids_before_moves: tuple[int, ...] = ()
        self.ready_ids = ready_ids
        self._own_ids = frozenset([info.id])  # Those that it has had since the last rename.
        self.shards = tuple(info.placement or range(shard_count))  # Those that hold its rows.
        self.lineage = info.lineage
        self._renamed_from = info.renamed_from
        self.spec = decode_spec(info.spec)
        self.mode = decode_mode(info.mode)
        self.dropped = False  # By this client.
        self._find = find

    @classmethod
    def fixed(cls, info: pb.TableInfo, shard_count: int) -> Self:
        """A reference to exactly this table. It follows no load or rename: `refresh` raises."""
        return cls(info, shard_count, lambda _: None)

    def as_info(self) -> pb.TableInfo:
        """What makes an equal `TableRef`."""
        return pb.TableInfo(
            id=self.id,  # Before all else: see `update`.
            lineage=self.lineage,
            renamed_from=self._renamed_from,
            spec=encode_spec(self.spec),
            mode=encode_mode(self.mode),
            placement=self.shards,  # Also if it is all: the reader may be on a later cluster.
        )

    def check_alive(self) -> None:
        if self.dropped:
            raise NotFound(f"{self.spec.label} has been dropped or renamed")

    def was_replaced(self, id: int) -> bool:
        """Whether a rename has put another table in the place of the one that had this id."""
        return id not in self._own_ids

    def check_not_replaced(self, id: int) -> None:
        if self.was_replaced(id):
            raise Replaced(
                f"this was made for the {self.spec.label} that a rename has since replaced; "
                "look its rows up again"
            )

    def has_moved_from(self, id: int) -> bool:
        """Whether only moves to other shards lie between that id and its present one."""
        return id in self._ids_before_moves

    def check_not_moved(self, id: int) -> None:
        """For a scan, whose places mean nothing to other shards."""
        if self.has_moved_from(id):
            raise Moved(f"{self.spec.label} has moved to other shards meanwhile; begin again")

    def check_suits(self, dim: int, compute_type: DType) -> None:
        """Refuse a lookup or a gradient from before a load that changed the width or the type."""
        if dim != self.spec.dim or compute_type != self.spec.compute_type:
            raise InvalidArgument(
                f"this was made for rows of {dim} {compute_type}, but a load has since made them "
                f"{self.spec.dim} {self.spec.compute_type}"
            )

    def update(self, info: pb.TableInfo, shard_count: int) -> None:
        """The id is written last. So a thread that reads it first never pairs the new id with the
        old spec or shards, and with the old id it gets `NotFound` and tries again.
        """
        mode = decode_mode(info.mode)
        if (info.id, mode, False) == (self.id, self.mode, self.dropped):
            return
        if self.has_moved_from(info.id):  # The old shards gave it, before another thread followed.
            return
        if info.id != self.id and info.renamed_from and info.renamed_from == self._renamed_from:
            self.move(info, shard_count)  # It came from a pickle after the client had followed.
        elif info.id != self.id:
            self._renamed_from = info.renamed_from
            self._own_ids = frozenset([info.id, *(() if info.renamed_from else self._own_ids)])
            self.spec = decode_spec(info.spec)
            self.shards = tuple(info.placement or range(shard_count))
            self._ids_before_moves = ()
            self.id = self.identity = info.id
        self.mode = mode
        self.dropped = False
        TableRef.generation = object()

    def move(self, info: pb.TableInfo, shard_count: int) -> None:
        """`info` is this table on the shards that it has moved to. The id is written last."""
        self._own_ids |= {info.id}
        self._ids_before_moves += (self.id,)
        self.shards = tuple(info.placement or range(shard_count))
        self.id = info.id
        TableRef.generation = object()

    def mark_dropped(self) -> None:
        self.dropped = True
        TableRef.generation = object()

    def refresh(self) -> bool:
        """Ask the shards again. Returns whether a call built for the old table suits the new."""
        old_id = self.id
        old = self.spec
        found = self._find(self.spec.name)
        if found is None or found[0].lineage != self.lineage:
            raise NotFound(f"{old.label} has been dropped or renamed") from None
        self.update(*found)
        # A rename may change `rows` under a reader. The shards check its ids against the new ones.
        rows_suit = old.rows == self.spec.rows or self.was_replaced(old_id)
        return rows_suit and (old.dim, old.dtype) == (self.spec.dim, self.spec.dtype)

    def has_other_rows_than(self, rows: int | None) -> bool:
        """For ids that were refused: whether the table has been replaced by one of another size.

        It asks the shards briefly, and gives no error of its own, so that the refusal stands.
        """
        if rows is not None and self.spec.rows == rows and not self.dropped:
            deadline = CURRENT.get()
            if deadline is None or deadline.at > time.monotonic() + _SECONDS_TO_LOOK_AGAIN:
                deadline = Deadline.after(_SECONDS_TO_LOOK_AGAIN)
            with contextlib.suppress(Error):
                deadline.run(self.refresh)
        return self.spec.rows != rows
