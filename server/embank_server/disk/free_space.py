"""The space on the disk that is kept free for the next snapshot.

Only a finished snapshot lets old logs be removed, so a log that filled the disk could never shrink.
Large changes are therefore refused while what would be left could not hold a snapshot.
"""

import time

from embank_kernels.errors import ResourceExhausted
from embank_protos.limits import size_text
from embank_server.disk.folder import Folder
from embank_server.disk.frames import FrameWriter
from embank_server.state.state import State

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
        """Of all that a whole snapshot holds of the tables, and of one that is being created."""
        cache = self._state.row_cache
        return self._state.memory.used - cache.counted_bytes + cache.host_bytes

    def measure(self) -> None:
        """Set `snapshot_bytes` to about the most that a snapshot would take now."""
        state = self._state
        self.snapshot_bytes = (
            self.table_bytes
            + state.row_cache.filled_bytes  # A snapshot writes the dirty rows to their files.
            + sum(_TABLE_BYTES + _POSITION_BYTES * t.index.capacity for t in state.all_tables())
            + _CLIENT_BYTES * len(state.clients.last)
        )
        self._stale_at = time.monotonic() + _FRESH_SECONDS_A_TABLE * len(state.tables)

    def spare_bytes(self) -> int:
        """How much the log may still grow. Negative if there is no room for a snapshot."""
        if time.monotonic() > self._stale_at:
            self.measure()
        written = snapshot.size if (snapshot := self.snapshot) else 0
        return self._folder.free_bytes() - max(0, self.snapshot_bytes - written) - _MARGIN_BYTES

    def fits_snapshot(self) -> bool:
        self.measure()
        return self.snapshot_bytes <= self._folder.free_bytes()

    def require(self, size: int) -> None:
        if size > self.spare_bytes():
            self.measure()
            if size > self.spare_bytes():
                raise ResourceExhausted(
                    f"the disk of --data-dir has {size_text(self._folder.free_bytes())} free, but "
                    f"this change needs {size_text(size)} and the shard keeps "
                    f"{size_text(self.snapshot_bytes + _MARGIN_BYTES)} for its next snapshot; "
                    "free some space or drop a table, then retry"
                )
