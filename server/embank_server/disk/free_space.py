"""The space on the disk that is kept free for the next snapshot.

Only a finished snapshot lets old logs be removed, so a log that filled the disk could never shrink.
Large changes are therefore refused while what would be left could not hold a snapshot.

With disk tables that includes every line of their caches, which a snapshot may have to write. Room
for one more row file is kept too, since only compaction can turn dead rows into free space.
"""

import time

from embank_kernels.errors import ResourceExhausted
from embank_protos.limits import size_text
from embank_server.disk.folder import Folder
from embank_server.disk.frames import FrameWriter
from embank_server.state.state import State
from embank_server.tables.backing import Room

_MARGIN_BYTES = 4 << 20  # For the small changes that are never refused, and the manifest.
_POSITION_BYTES = 8
_CLIENT_BYTES = 16
_TABLE_BYTES = 4096
# The estimate is cached this long for each table: thousands are too many to add up on every push.
_FRESH_SECONDS_A_TABLE = 50e-6


class FreeSpace:
    def __init__(self, folder: Folder, state: State) -> None:
        self._folder = folder
        self._state = state
        self.snapshot: FrameWriter | None = None  # The one being written.
        self.measure()

    @property
    def table_bytes(self) -> int:
        """About what the tables take in a whole snapshot, with one that is being created."""
        cache = self._state.row_cache
        memory = self._state.memory
        return memory.used - memory.in_snapshot - cache.counted_bytes + cache.host_bytes

    def measure(self) -> None:
        """Set `snapshot_bytes` to about the most that a snapshot would take now."""
        state = self._state
        on_disk = state.row_cache.disk_tables
        files = (file for each in on_disk for file in each.rows.files)
        self._compaction_bytes = max((file.live_bytes for file in files), default=0)
        self.snapshot_bytes = (
            self.table_bytes
            + sum(each.cache.lines * each.table.spec.disk_row_bytes for each in on_disk)
            + sum(_TABLE_BYTES + _POSITION_BYTES * t.index.capacity for t in state.all_tables())
            + _CLIENT_BYTES * len(state.clients.last)
        )
        self._stale_at = time.monotonic() + _FRESH_SECONDS_A_TABLE * len(state.tables)

    def spare_bytes(self) -> int:
        """The free bytes beyond what is reserved. Negative if a snapshot might not fit."""
        if time.monotonic() > self._stale_at:
            self.measure()
        written = snapshot.size if (snapshot := self.snapshot) else 0
        kept = max(0, self.snapshot_bytes - written) + self._compaction_bytes + _MARGIN_BYTES
        return self._folder.free_bytes() - kept

    def fits_snapshot(self) -> bool:
        self.measure()
        return self.snapshot_bytes <= self._folder.free_bytes()

    def require(self, size: int, room: Room = Room.SPARE) -> None:
        """Raise `ResourceExhausted` unless so many bytes may be written."""
        if room is Room.FOR_DIRTY_LINES:
            return
        if self._state.row_cache.is_over:  # A change has just borrowed lines.
            self.measure()
        if size > self.spare_bytes():
            self.measure()
            more = self._compaction_bytes if room is Room.FOR_COMPACTION else 0
            if size > self.spare_bytes() + more:
                kept = self.snapshot_bytes + self._compaction_bytes + _MARGIN_BYTES
                raise ResourceExhausted(
                    f"the disk of --data-dir has {size_text(self._folder.free_bytes())} free, but "
                    f"this change needs {size_text(size)} and the shard keeps "
                    f"{size_text(kept)} for its next snapshot; "
                    "free some space or drop a table, then retry"
                )
