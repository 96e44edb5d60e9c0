"""The base class of changes: the phases that every change goes through."""

import contextlib
from collections.abc import Callable

from embank_kernels.errors import StepTimeout
from embank_protos.codecs.modes import Sync
from embank_protos.codecs.status import DroppedMeanwhile
from embank_protos.v1 import shard_pb2 as pb
from embank_server.state.call_memory import POLL_SECONDS
from embank_server.state.claims import StillWanted
from embank_server.state.state import State
from embank_server.tables.sync_steps import SyncSteps

# Of all the ranks that wait for one step. A thousand that polled often would keep the last one out.
_POLLS_A_SECOND = 256
_LONGEST_POLL = 4.0  # Seconds. A shard that stops waits so long for them.


class Change:
    """One request to change the shard's state. Subclasses override the phases that they need.

    1. `prepare` runs under no lock, beside other changes.
    2. Then it is this change's turn: it holds `state.changing`, and lookups go on. `check` may
       refuse, and otherwise the change is logged.
    3. `apply` alone takes the exclusive lock, which keeps lookups out. `applied` ends the turn.
    4. `answer` runs under no lock, and may wait.

    A table may be dropped or renamed between `prepare` and `check`, so `check` fetches it again,
    by the id in the request. A change to rows calls `make_room` and `hold_rows` in `check`, and
    `Table.place` in `apply`, which tells a running snapshot and the next.
    One that writes rows itself also calls `Table.note_changed`, which tells the table's tracker.
    A change to one table's `steps` first calls `state.cohorts.separate`.

    `prepare` and `check` count large arrays with `state.memory.calls.take` before they make them,
    and also those that `apply` will make. If other calls hold the memory, both are run again.

    Recovery runs `prepare`, `check` and `apply`. A repeat runs only `repeated` and `answer`.
    """

    is_synced = False  # Whether it must outlast a power cut, also without --fsync.

    def __init__(self, state: State, request: pb.ChangeRequest) -> None:
        self.state = state
        self.request = request

    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        """Decode, validate and do the slow work. `cleanup` unwinds when its turn has ended."""

    def check_level(self) -> None:
        """Refuse to open a new Sync step while a move is bringing all shards to the same one.

        It runs just before `check`, only during a move, and never in recovery.
        """

    def check(self) -> None:
        """Refuse if the state does not allow the change, and take the memory that it needs.

        What lookups read, such as a table's arrays, may move only under the exclusive lock.
        """

    def apply(self, now: float) -> None:
        """Change the state. It is logged already, so this must not refuse, or read a clock."""

    def applied(self) -> None:
        """Take the samples that metrics want of the change. Lookups have resumed."""

    def refused(self) -> None:
        """Count a refused change in the metrics."""

    def repeated(self, payload: memoryview) -> None:
        """Count a duplicate of an applied change in the metrics."""

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        """Fill in the response, from the state and the request alone: a repeat runs this too."""

    def wait_for_steps(
        self,
        table_id: int,
        blocked: Callable[[SyncSteps], bool],
        describe: Callable[[SyncSteps], str],
        still_wanted: StillWanted,
        since_step_opened: bool,
    ) -> None:
        """Wait, holding no lock, while a Sync table is `blocked` and its timeout allows."""
        arrived = self.state.now()
        deadline = None
        while True:
            with self.state.lock.shared:
                if self.state.move.is_retired:  # No step was open, and its tables may be gone.
                    return
                if (table := self.state.tables.get(table_id)) is None:
                    raise DroppedMeanwhile("a table was dropped or loaded anew during its step")
                if table.steps is None or not blocked(table.steps):
                    return
                assert isinstance(table.mode, Sync)
                timeout = table.mode.timeout
                progress = table.steps.progress
                poll = min(max(POLL_SECONDS, table.steps.trainers / _POLLS_A_SECOND), _LONGEST_POLL)
                if deadline is None:
                    due = table.steps.opened + timeout
                    # A retry after the step has timed out waits a whole timeout again.
                    deadline = due if since_step_opened and due > arrived else arrived + timeout
                if (remaining := deadline - self.state.now()) <= 0:
                    raise StepTimeout(
                        f"{table.spec.label}: {describe(table.steps)} within {timeout:g} s; "
                        "retry() waits again, and Sync(timeout=...) sets how long"
                    )
            progress.wait(min(poll, remaining))
            still_wanted()
