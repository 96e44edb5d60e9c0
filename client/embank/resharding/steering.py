"""Throttling the sources' pushes, and holding their Sync steps back, while the command lives.

Both are leases, which expire on the shards after a few seconds, so a thread renews them. That also
tells a second command that this one is alive.
"""

import contextlib
import threading

from embank.changes.delivery import ChangeSequence, Delivery, to_each
from embank.resharding.side import Side
from embank.rpc.interrupts import Notifier, start_thread
from embank_kernels.errors import Error
from embank_protos.codecs.sites import STEERING_SECONDS
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2

_REPEAT_SECONDS = STEERING_SECONDS / 10


class Steering:
    def __init__(self, sources: Side, move: int) -> None:
        self.push_interval = 0.0
        self._shards = sources.shards
        self._sequence = ChangeSequence(sources.cluster)
        self._move = move
        self._limits: tuple[list[pb.Barrier], list[int]] = [], []
        self._sending = threading.Lock()
        self._stops = Notifier()
        self._is_stopped = False

    def start(self) -> None:
        start_thread("embank-steering", self._repeat)

    def stop(self) -> None:
        self._is_stopped = True
        self._stops.notify_all()

    def pace(self, push_interval: float) -> None:
        """Have each source leave so many seconds between pushes. 0 lifts the throttle."""
        if push_interval != self.push_interval:
            self.push_interval = push_interval
            self._send()

    def limit(self, limits: list[pb.Barrier], exempt: list[int]) -> None:
        """Let no trainer but the `exempt` begin a step at `limits`. In force on return."""
        if (limits, exempt) != self._limits:
            self._limits = limits, exempt
            self._send()

    def _repeat(self) -> None:
        while not self._stops.wait_for(lambda: self._is_stopped, _REPEAT_SECONDS):
            with contextlib.suppress(Error):  # The command's next call will meet it too.
                self._send()

    def _send(self) -> None:
        with self._sending:
            limits, exempt = self._limits
            step = pb.Move(
                step=pb.Move.STEP_STEER,
                id=self._move,
                push_interval=self.push_interval,
                limits=limits,
                exempt=exempt,
            )
            requests = to_each(self._shards, shard_pb2.ChangeRequest(move=step))
            Delivery(self._sequence, requests).send()
