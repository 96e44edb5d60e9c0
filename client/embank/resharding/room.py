"""Whether the targets can take the tables and the sources' clients, and where each table goes."""

import math
import sys
from collections.abc import Sequence

import numpy as np

from embank.files import fit_check
from embank.resharding.side import Looks, Side
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.placer import Placement, Placer
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument, ResourceExhausted
from embank_protos.limits import size_text
from embank_protos.placement import rows_on
from embank_protos.spec import TableSpec

# The standard deviations by which a part may exceed the mean, since a hash spreads the ids.
_DEVIATIONS = 4
_COPIES_ON_DISK = 2  # The log of the copy, and the snapshot that replaces it.
_WITHOUT_ROOM = (
    "let the least recently updated rows go with --allow-eviction, or first delete some; "
    "nothing has moved"
)


def check_alike(sources: Side, targets: Side) -> None:
    """Refuse shards that could not carry a move out, or would turn the sources' readers away."""
    old, new = sources.look(), targets.look()
    for side, looks in (sources, old), (targets, new):
        for look in looks:
            if not look.HasField("move_report"):
                raise InvalidArgument(f"{side.label(look.shard)} is too old to move; upgrade it")
            if not look.move_report.HasField("free_disk_bytes"):
                raise InvalidArgument(
                    f"{side.label(look.shard)} has no --data-dir, which every shard of a move needs"
                )
    digests = {look.move_report.read_token_digest for look in old} - {b""}
    for look in new:
        if look.move_report.needs_token and digests - {look.move_report.read_token_digest}:
            raise InvalidArgument(
                f"{targets.label(look.shard)} would refuse the read-only token of the present "
                "shards; give it the same --read-token-file"
            )


class Room:
    """The targets' memory and disks, as they will be with the tables that it has placed."""

    def __init__(self, sources: Side, targets: Side, allow_eviction: bool) -> None:
        self._sources = sources
        self._targets = targets
        self._allow_eviction = allow_eviction
        self._looks: Looks = targets.look()
        self._placer = Placer(self._looks)
        self._sizes: dict[int, tuple[TableSpec, Placement, list[int]]] = {}  # By the table's id.

    def place(self, table: TableRef, rows: int) -> Placement:
        """Choose the shards for a table that has `rows` rows now. Raises if it cannot fit."""
        spec = table.spec
        shards = len(self._looks)
        parts = self._placer.count_parts(spec)
        shares = fit_check.shares_of_max_rows(spec, parts)
        most = _most_rows_by_part(spec, rows, parts)
        sizes = fit_check.bytes_by_part(spec, most)
        placement = self._placer.choose(parts, max(sizes))
        holders = placement or range(shards)
        if not self._allow_eviction and (most > shares).any():
            self._count_rows(table, holders)
        by_shard = fit_check.by_shard(sizes, holders, shards)
        self._placer.add(spec, placement, by_shard)
        self._sizes[table.id] = spec, placement, by_shard
        self._check_totals()
        return placement

    def release(self, table: int) -> None:
        self._placer.remove(*self._sizes.pop(table))

    def check_shares(self, spec: TableSpec, rows: Array, holders: Sequence[int]) -> int:
        """How many of each part's `rows` exceed `max_rows`. Raises unless eviction is allowed."""
        if not self._allow_eviction:
            fit_check.check_max_rows(spec, rows, holders, len(self._looks), _WITHOUT_ROOM)
        return int(np.maximum(rows - fit_check.shares_of_max_rows(spec, len(rows)), 0).sum())

    def _count_rows(self, table: TableRef, holders: Sequence[int]) -> None:
        """Scan the ids to count each part exactly, for a table that is close to `max_rows`."""
        rows = np.zeros(len(holders), INT64)
        for chunk in bulk.scan(self._sources, table, sys.maxsize, with_state=False):
            rows += fit_check.rows_by_part(chunk.ids, len(holders))
        self.check_shares(table.spec, rows, holders)

    def _check_totals(self) -> None:
        needs = [(spec, sizes) for spec, _, sizes in self._sizes.values()]
        on_devices = [fit_check.on_devices(self._looks, spec, sizes) for spec, sizes in needs]
        totals = np.sum(on_devices, axis=0).tolist()
        fit_check.check_storage(self._looks, needs, "the move")
        fit_check.check_memory(self._looks, totals, "the move", [spec for spec, _ in needs])
        for number, (look, size) in enumerate(zip(self._looks, totals, strict=True)):
            size += sum(fit_check.bytes_outside(look, spec, own[number]) for spec, own in needs)
            if _COPIES_ON_DISK * size > (free := look.move_report.free_disk_bytes):
                raise ResourceExhausted(
                    f"the move needs {size_text(_COPIES_ON_DISK * size)} in the --data-dir of "
                    f"{self._targets.label(look.shard)}, for its log and a snapshot, but the disk "
                    f"has {size_text(free)} free; nothing was changed"
                )


def _most_rows_by_part(spec: TableSpec, rows: int, parts: int) -> Array:
    if spec.rows:
        return np.array([rows_on(spec.rows, part, parts) for part in range(parts)])
    mean = rows / parts
    return np.full(parts, min(rows, math.ceil(mean + _DEVIATIONS * math.sqrt(mean))))
