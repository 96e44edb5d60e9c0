"""The road that every change takes."""

import contextlib
from collections.abc import Callable

from embank_kernels.errors import StepTimeout
from embank_protos.codecs.modes import Sync
from embank_protos.codecs.status import DroppedMeanwhile
from embank_protos.v1 import shard_pb2 as pb
from embank_server.state.memory import POLL_SECONDS
from embank_server.state.state import State
from embank_server.tables.sync_steps import SyncSteps

# Raises when the caller has gone or the shard is stopping.
StillWanted = Callable[[], None]


class Change:
    """`prepare`, then under the shard's lock `check`, the log and `apply`, and then `answer`.

    Recovery takes the same road without `answer`. A repeat gets `repeated` and `answer` alone.
    """

    def __init__(self, state: State, request: pb.ChangeRequest) -> None:
        self.state, self.request = state, request

    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        """Decode, validate and do the slow work. `cleanup` unwinds once the lock is released."""

    def check(self) -> None:
        """Refuse if the state does not allow the change, and take the memory that it needs."""

    def apply(self, now: float) -> None:
        """Never refuses, and reads no clock."""

    def refused(self) -> None:
        """Count a refusal."""

    def repeated(self) -> None:
        """Count a repeat."""

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        """Fill in the response, waiting if need be. It follows from the state and request."""

    def wait_for_steps(
        self,
        table_id: int,
        blocked: Callable[[SyncSteps], bool],
        describe: Callable[[SyncSteps], str],
        still_wanted: StillWanted,
        since_step_opened: bool,
    ) -> None:
        """Wait, holding no lock, while a Sync table is `blocked` and its timeout allows."""
        arrived, deadline = self.state.now(), None
        while True:
            with self.state.lock.shared:
                if (table := self.state.tables.get(table_id)) is None:
                    raise DroppedMeanwhile("a table was dropped or loaded anew during its step")
                if table.steps is None or not blocked(table.steps):
                    return
                assert isinstance(table.mode, Sync)
                timeout, progress = table.mode.timeout, table.steps.progress
                if deadline is None:
                    due = table.steps.opened + timeout
                    deadline = due if since_step_opened and due > arrived else arrived + timeout
                if (remaining := deadline - self.state.now()) <= 0:
                    raise StepTimeout(
                        f"{table.spec.label}: {describe(table.steps)} within {timeout:g} s; "
                        "retry() waits again, and Sync(timeout=...) sets how long"
                    )
            progress.wait(min(POLL_SECONDS, remaining))
            still_wanted()
