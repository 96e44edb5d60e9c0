"""Bringing Sync tables to rest: their open steps end, and no other begins.

A rank that an open step waits for may first have to push another table, which has come to rest. So
once a step has stalled, the ranks that it waits for are let through anywhere.
"""

import time

from embank.resharding.comparison import Steps
from embank.resharding.steering import Steering
from embank_protos.v1 import move_pb2 as pb

_STALL_SECONDS = 0.2


class Levelling:
    def __init__(self, steering: Steering) -> None:
        self._steering = steering
        self._held: set[int] = set()  # The tables that nobody could begin a step of.
        self._open: dict[tuple[int, str], float] = {}  # By table and step: since when.

    def rests(self, tables: dict[int, Steps]) -> bool:
        """Whether these tables are at rest, and can begin no further step.

        If not, it limits them to the steps that are open, and lifts the limits of all other tables.
        """
        now = time.monotonic()
        unlevel = [(id, why) for id, steps in tables.items() if (why := steps.unlevel)]
        if not unlevel and self._held.issuperset(tables):
            return True
        self._open = {step: self._open.get(step, now) for step in unlevel}
        awaited = {
            trainer
            for (id, _), since in self._open.items()
            if now - since > _STALL_SECONDS
            for barrier in tables[id].barriers.values()
            for trainer in barrier.awaited
        }
        self._steering.limit(_limits_of(tables), sorted(awaited))
        self._held = set() if awaited else set(tables)
        return False


def _limits_of(tables: dict[int, Steps]) -> list[pb.Barrier]:
    alike: dict[tuple[int, int], list[int]] = {}
    for table, steps in tables.items():
        alike.setdefault(steps.first_unopened, []).append(table)
    return [pb.Barrier(tables=ids, round=round, step=step) for (round, step), ids in alike.items()]
