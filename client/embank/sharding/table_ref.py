"""What a client knows of a table, and how that follows loads, renames and moves.

A table is known by three numbers:

- `id` is what requests carry. A load, a rename and a move each give a new one.
- `identity` outlasts a move, after which the table has the same rows, steps and settings.
- `lineage` also outlasts a load, or a rename that replaces the table. Open handles follow it.

Invariant: `id` is written after the spec and the shards, and must be read before them. A request
built during an update then has the old id, which the shards refuse, and is built again.
"""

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

    After a load, gradients that were made for the old table may still be pushed. After a rename
    they may not, since the rows are unrelated. So whatever outlasts a lookup keeps the id that it
    was made for, and `check_not_replaced` refuses it.
    """

    # A token that is replaced whenever this process learns that any table's id, mode or existence
    # has changed. Caches keep it, and are rebuilt once it differs.
    generation = object()

    def __init__(
        self,
        info: pb.TableInfo,
        shard_count: int,
        find: Callable[[str], tuple[pb.TableInfo, int] | None],
        ready_ids: Callable[[], Set[int]] = frozenset,
    ) -> None:
        """`find` asks the shards for a name's table, and also gives their number.

        `ready_ids` gives the ids of all tables that are current, so that a lookup of many tables
        refreshes only the stale ones.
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
        """The message from which an equal `TableRef` can be made, for a pickle."""
        return pb.TableInfo(
            id=self.id,  # Before all else: see `update`.
            lineage=self.lineage,
            renamed_from=self._renamed_from,
            spec=encode_spec(self.spec),
            mode=encode_mode(self.mode),
            # Listed even if it is all shards: the pickle may be read after a move.
            placement=self.shards,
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
        """Refuse to go on with a scan after a move: its positions are those of the old shards."""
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
        """Adopt what the shards say of this lineage now.

        The id is written last. So a thread that reads it first never pairs the new id with the old
        spec or shards, and with the old id it gets `NotFound` and tries again.
        """
        mode = decode_mode(info.mode)
        if (info.id, mode, False) == (self.id, self.mode, self.dropped):
            return
        # A stale answer from the old shards: another thread has followed a move since.
        if self.has_moved_from(info.id):
            return
        if info.id != self.id and info.renamed_from and info.renamed_from == self._renamed_from:
            # The same table after a move, if this reference was unpickled once the client had
            # followed.
            self.move(info, shard_count)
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
        """After an id was out of range: whether the table's `rows` has changed from `rows`.

        A load or a rename may have brought a larger table, so this refreshes the reference. It
        waits a second at most and suppresses errors, so that the caller's own error is the one
        raised.
        """
        if rows is not None and self.spec.rows == rows and not self.dropped:
            deadline = CURRENT.get()
            if deadline is None or deadline.at > time.monotonic() + _SECONDS_TO_LOOK_AGAIN:
                deadline = Deadline.after(_SECONDS_TO_LOOK_AGAIN)
            with contextlib.suppress(Error):
                deadline.run(self.refresh)
        return self.spec.rows != rows
