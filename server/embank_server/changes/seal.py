"""Sealing a target: its tables take over all that the sources' had beside their rows."""

from typing import NamedTuple

from embank_kernels.checks import as_integer
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.modes import Mode, Sync, decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.limits import MAX_COUNTER
from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_server.state.state import State
from embank_server.tables.table import Table


class _Arrival(NamedTuple):
    message: pb.Move.Arrival
    mode: Mode | None
    hyperparameters: dict[str, Hyperparameter]
    barrier: pb.Barrier | None


class Seal:
    """Making one checks the message."""

    def __init__(self, state: State, message: pb.Move) -> None:
        self._state = state
        self._arrivals: dict[Table, _Arrival] = {}
        if sorted(each.table for each in message.arrivals) != sorted(state.tables):
            raise InvalidArgument("`arrivals` must name each of the target's tables once")
        barriers = {table: barrier for barrier in message.barriers for table in barrier.tables}
        for each in message.arrivals:
            table = state.tables[each.table]
            try:
                self._arrivals[table] = _checked(table, each, barriers.get(table.id))
            except Error as error:
                raise about(table.spec.label, error) from None

    def apply(self) -> None:
        for table, (message, mode, hyperparameters, barrier) in self._arrivals.items():
            table.trim()
            table.updates = message.updates
            table.renamed_from = message.renamed_from
            if table.spec.rule:
                table.set_hyperparameters(hyperparameters)
            if mode:
                table.set_mode(mode)
            if barrier and table.steps and table.is_held:
                table.steps.round, table.steps.step = barrier.round, barrier.step
                table.steps.left = set(barrier.left)
                table.steps.owners = dict(zip(barrier.ranks, barrier.trainers, strict=True))
        self._state.set_stages(self._arrivals, table_pb2.STAGE_READY)


def _checked(table: Table, message: pb.Move.Arrival, barrier: pb.Barrier | None) -> _Arrival:
    as_integer("updates", message.updates, 0, MAX_COUNTER)
    mode = decode_mode(message.mode) if message.mode.WhichOneof("kind") else None
    hyperparameters = {}
    if rule := table.spec.rule:
        given = decode_hyperparameters(message.hyperparameters)
        hyperparameters = rule.changed(table.hyperparameters, given)
    if barrier:
        if not isinstance(mode, Sync) or len(barrier.ranks) != len(barrier.trainers):
            raise InvalidArgument("a barrier needs the mode Sync, and a trainer for each rank")
        as_integer("round", barrier.round, 0, MAX_COUNTER)
        as_integer("step", barrier.step, 0, MAX_COUNTER)
        as_integer("a rank", max((0, *barrier.left, *barrier.ranks)), 0, mode.trainers - 1)
    return _Arrival(message, mode, hyperparameters, barrier)
