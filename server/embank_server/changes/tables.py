"""Changes that make, set up and drop tables."""

import contextlib
import logging
from collections.abc import Iterable

from embank_kernels.errors import (
    AlreadyExists,
    Error,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    about,
)
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.modes import decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.limits import MAX_TABLES, size_text
from embank_protos.spec import TableSpec
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_server.changes.base import Change
from embank_server.changes.freeing import free_in_background
from embank_server.changes.step_end import finish_steps, make_room_for_steps
from embank_server.state.claims import StillWanted
from embank_server.tables.table import Table

_FIRST_STAGES = (table_pb2.STAGE_CREATING, table_pb2.STAGE_FILLING, table_pb2.STAGE_LOADING)
_logger = logging.getLogger(__name__)


class CreateTable(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        state = self.state
        message = self.request.create_table
        spec = decode_spec(message.spec)
        mode = decode_mode(message.mode)
        if not message.table or message.stage not in _FIRST_STAGES:
            raise InvalidArgument(
                "a new table needs an id, and the stage CREATING, FILLING or LOADING"
            )
        spec.check_placement(message.placement, state.config.shards)
        # Creators take turns, so that many trainers asking for one table allocate it once. Renames
        # take the same turns, so no name gets another table between `prepare` and `apply`.
        cleanup.enter_context(state.creating)
        self._table = None
        if (old := state.named(spec.name)) and old.id != message.replaces:
            if old.id == message.table and old.placement != tuple(message.placement):
                raise InvalidArgument(
                    f"{spec.label}: the placement is {list(message.placement)}, but this shard was "
                    f"given {list(old.placement)}; every shard must be given the same"
                )
            return
        self._check_id()
        if any(spec.name in (rename.old_name, rename.new_name) for rename in state.renames()):
            raise NotFound(f'a rename has reserved the name "{spec.name}"; try again')
        if len(state.tables) >= MAX_TABLES and not old:
            raise ResourceExhausted(f"there are {MAX_TABLES} tables, which is the limit")
        lineage = message.lineage or message.table
        table = state.new_table(message.table, lineage, spec, message.placement)
        table.check_protocol(self.request.protocol)
        table.stage = message.stage
        if message.mode.WhichOneof("kind"):
            table.set_mode(mode)
        self._reservation = cleanup.enter_context(contextlib.ExitStack())
        self._cache_bytes, what = state.row_cache.needs_of_new(table, table.index.capacity)
        self._reservation.enter_context(state.memory.reserve(table.bytes + self._cache_bytes, what))
        # A move brings every row before anything reads one.
        table.allocate(state.device, state.memory.limit, fill=not self.request.to.move)
        self._table = table

    def check(self) -> None:
        if self._table:
            self._check_id()
            # The last table that used the row cache may have been dropped since.
            size, what = self.state.row_cache.needs_of_new(self._table, self._table.index.capacity)
            self.state.memory.require(size - self._cache_bytes, what)
        elif not self.state.named(self.request.create_table.spec.name):
            raise NotFound("the table of that name was dropped meanwhile; create it again")

    def apply(self, now: float) -> None:
        if self._table:
            if old := self.state.named(self._table.spec.name):
                self.state.drop(old.id)
            self.state.add(self._table)
            self._reservation.close()
            _logger.info("created %s: %s", self._table.spec.label, size_text(self._table.bytes))

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        with self.state.lock.shared:
            self.state.move.check_not_retired()
            table = self.state.named(self.request.create_table.spec.name)
            if table is None:
                raise NotFound("the table has been dropped")
            table.check_protocol(self.request.protocol)  # Another creator may have won.
            response.table.CopyFrom(table.info())
        # Refused here and not in `check`, since logs hold such requests, and must still replay.
        # They change nothing.
        if table.id == self.request.create_table.table:
            _check_same(self.request.create_table, table.spec, response.table)

    def _check_id(self) -> None:
        id = self.request.create_table.table
        if id in self.state.dropped:
            raise NotFound("the table has been dropped")
        if id in self.state.tables:
            raise AlreadyExists(f"the id {id} belongs to {self.state.tables[id].spec.label}")


def _check_same(message: pb.CreateTable, spec: TableSpec, info: table_pb2.TableInfo) -> None:
    """Refuse to create a table again unless it is described as it was the first time."""
    found = [] if message.spec == info.spec else differences(spec, decode_spec(message.spec))
    if (lineage := message.lineage or message.table) != info.lineage:
        found.append(f"lineage is {info.lineage}, not {lineage}")
    is_unfinished = info.stage in _FIRST_STAGES
    if is_unfinished and message.stage != info.stage:
        name = table_pb2.Stage.Name
        found.append(f"stage is {name(info.stage)}, not {name(message.stage)}")
    # Once a table is ready its mode may be set, and a slow creator still brings the first one.
    if is_unfinished or not info.HasField("mode"):
        has, wants = decode_mode(info.mode), decode_mode(message.mode)
        if has != wants:
            found.append(f"mode is {has}, not {wants}")
    if found:
        raise InvalidArgument(
            f"{spec.label} with id {info.id} exists on this shard, and {'; '.join(found)}; every "
            "shard must be given the spec, lineage, stage and mode that shard 0 answered with"
        )


class SetStage(Change):
    def check(self) -> None:
        stage = self.request.set_stage.stage
        if stage not in (table_pb2.STAGE_READY, table_pb2.STAGE_DROPPING):
            raise InvalidArgument(f"stage is {stage}, but must be READY or DROPPING")
        allowed = (*_FIRST_STAGES, stage) if stage == table_pb2.STAGE_READY else None
        id = self.request.set_stage.table
        if stage == table_pb2.STAGE_DROPPING:
            self._check_not_being_renamed(id)
        self._table = self.state.table(id, allowed)

    def _check_not_being_renamed(self, id: int) -> None:
        for rename in self.state.renames():
            if id in (rename.table, rename.new_id, rename.replaces):
                raise InvalidArgument(
                    f'table "{rename.old_name}" is being renamed to "{rename.new_name}", so '
                    "neither can be dropped yet; try again, with a client that can rename"
                )

    def apply(self, now: float) -> None:
        if self._table.stage != table_pb2.STAGE_REPLACED:  # Or it would have its name back.
            self.state.set_stage(self._table, self.request.set_stage.stage)


class DropTable(Change):
    def apply(self, now: float) -> None:
        if table := self.state.tables.get(self.request.drop_table.table):
            _logger.info("dropped %s", table.spec.label)
            if table.stage == table_pb2.STAGE_REPLACED:
                free_in_background(table)
        self.state.drop(self.request.drop_table.table)


class SetMode(Change):
    def check(self) -> None:
        self._mode = decode_mode(self.request.set_mode.mode)
        table = self._table = self.state.table(self.request.set_mode.table)
        if table.steps and not table.keeps_steps(self._mode):
            make_room_for_steps(self.state, table)

    def apply(self, now: float) -> None:
        self.state.cohorts.separate(self._table)
        if self._table.steps and not self._table.keeps_steps(self._mode):
            finish_steps(self.state, self._table, now, complete_only=False)
        self._table.set_mode(self._mode)


class SetHyperparameters(Change):
    """Set the hyperparameters of one table, or of many at once."""

    def check(self) -> None:
        request = self.request
        messages: Iterable[pb.SetHyperparameters] = request.set_many_hyperparameters.tables
        if request.HasField("set_hyperparameters"):
            messages = [request.set_hyperparameters]
        self._values: dict[Table, dict[str, Hyperparameter]] = {}
        for message in messages:
            table = self.state.table(
                message.table, (table_pb2.STAGE_READY, table_pb2.STAGE_LOADING)
            )
            try:
                if table.spec.rule is None:
                    raise InvalidArgument("it is frozen, so it has no hyperparameters")
                if table in self._values:
                    raise InvalidArgument("the request names it twice, but may name it once")
                changes = decode_hyperparameters(message.values)
                self._values[table] = table.spec.rule.changed(table.hyperparameters, changes)
            except Error as error:
                raise about(table.spec.label, error) from None

    def apply(self, now: float) -> None:
        for table, values in self._values.items():
            table.set_hyperparameters(values)
