"""Changes to who takes part: clients that register, and ranks that join and leave."""

from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.modes import encode_mode
from embank_protos.codecs.status import ModeChanged
from embank_protos.spec import check_name
from embank_protos.v1 import shard_pb2 as pb
from embank_server.changes.base import Change
from embank_server.changes.step_end import finish_steps, make_room_for_steps
from embank_server.state.claims import StillWanted
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.table import Table


class Register(Change):
    """Admit a client. The shard puts a new id in the request, and committing it records that id."""

    def check(self) -> None:
        wanted = self.request.register.cluster
        cluster = self.state.cluster
        if wanted and cluster and wanted != cluster:
            raise InvalidArgument(f"the shard belongs to cluster {cluster!r}, not to {wanted!r}")
        if wanted and not cluster:
            check_name(wanted)

    def apply(self, now: float) -> None:
        self.state.cluster = self.state.cluster or self.request.register.cluster

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        response.client = self.request.client


def _steps_of(table: Table) -> SyncSteps:
    if table.steps is None:
        raise ModeChanged(f"{table.spec.label}: its update mode is {table.mode}, not Sync")
    return table.steps


class JoinSteps(Change):
    def check(self) -> None:
        message = self.request.join_steps
        table = self._table = self.state.table(message.table)
        steps = _steps_of(table)
        try:
            steps.check_rank(message.rank)
            if message.rank in steps.owners and not message.take_over:
                steps.check_owner(message.rank, message.trainer)
        except Error as error:
            raise about(table.spec.label, error) from None

    def apply(self, now: float) -> None:
        message = self.request.join_steps
        self.state.cohorts.separate(self._table)
        _steps_of(self._table).owners[message.rank] = message.trainer

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        message = self.request.join_steps
        place = response.place
        if message.wait:
            self.wait_for_steps(
                message.table,
                lambda steps: message.rank in steps.left,
                lambda steps: f"rank {message.rank} has left, but {steps.members_text()} did not",
                still_wanted,
                since_step_opened=False,
            )
        with self.state.lock.shared:
            self.state.move.check_not_retired()
            table = self.state.table(message.table)
            steps = _steps_of(table)
            place.mode.CopyFrom(encode_mode(table.mode))
            place.round, place.step = steps.round_of(message.rank), steps.next_step(message.rank)
            place.waiting = message.rank in steps.left


class Leave(Change):
    def check(self) -> None:
        message = self.request.leave
        table = self._table = self.state.table(message.table)
        steps = _steps_of(table)
        try:
            steps.check_owner(message.rank, message.trainer)
            if message.round > steps.round:
                raise InvalidArgument(f"round is {message.round}, but it is round {steps.round}")
        except Error as error:
            raise about(table.spec.label, error) from None
        if message.round == steps.round and steps.waits_only_for(message.rank):
            make_room_for_steps(self.state, table)

    def apply(self, now: float) -> None:
        self.state.cohorts.separate(self._table)
        steps = _steps_of(self._table)
        if self.request.leave.round == steps.round:
            steps.left.add(self.request.leave.rank)
            finish_steps(self.state, self._table, now)
            steps.end_round_if_all_left()
