"""The steps of giving a table another name. RENAMING in table.proto has their order.

All that a rename leaves between two steps is in the tables' `stage` and `rename`, so snapshots hold
it, and any client can read there what remains to be done.
"""

import contextlib
import logging

from embank_kernels.errors import AlreadyExists, InvalidArgument, NotFound
from embank_kernels.records import Field
from embank_protos.spec import check_name
from embank_protos.v1 import table_pb2 as pb
from embank_server.changes.base import Change
from embank_server.tables.counts import SearchCounts
from embank_server.tables.sync_steps import SyncSteps
from embank_server.tables.table import Table

_READY = (pb.STAGE_READY,)
_logger = logging.getLogger(__name__)


class RenameTable(Change):
    def prepare(self, payload: memoryview, cleanup: contextlib.ExitStack) -> None:
        self._step = self.request.rename_table.step
        self._rename = rename = pb.Rename()
        rename.CopyFrom(self.request.rename_table.rename)  # Tables keep it, and not the request.
        if self._step == pb.RenameTable.STEP_ASK:
            return
        if self._step not in (pb.RenameTable.STEP_BEGIN, pb.RenameTable.STEP_SWITCH):
            raise InvalidArgument(f"step is {self._step}, but must be ASK, BEGIN or SWITCH")
        check_name(rename.new_name)
        if not rename.new_id or rename.new_name == rename.old_name:
            raise InvalidArgument("a rename needs a new id, and a name other than the old one")
        cleanup.enter_context(self.state.creating)  # See `CreateTable`.

    def check(self) -> None:
        state = self.state
        rename = self._rename
        self._table: Table | None = None
        if self._step == pb.RenameTable.STEP_ASK:
            return
        if self._step == pb.RenameTable.STEP_SWITCH and rename.table not in state.tables:
            return  # Another client has finished it, or this shard has lost the table.
        is_begun = self._step == pb.RenameTable.STEP_SWITCH and rename in state.renames()
        table = state.table(rename.table, None if is_begun else _READY)
        if table.spec.name != rename.old_name:
            raise NotFound(f"the id {rename.table} belongs to {table.spec.label}")
        if rename.new_id in state.tables or rename.new_id in state.dropped:
            raise AlreadyExists(f"the id {rename.new_id} has been used")
        if not is_begun:
            self._check_no_other_rename()
        self._replaced = self._holder_of_new_name()
        if self._replaced:
            table.spec.check_may_replace(self._replaced.spec)
        self._table = table

    def apply(self, now: float) -> None:
        if self._table is None:
            return
        if self._step == pb.RenameTable.STEP_BEGIN:
            self._table.rename = self._rename
            self.state.set_stage(self._table, pb.STAGE_RENAMING)
        else:
            self._switch(self._table)

    def _check_no_other_rename(self) -> None:
        rename = self._rename
        for other in self.state.renames():
            if other.new_name in (rename.old_name, rename.new_name):
                raise AlreadyExists(f'another rename has reserved the name "{other.new_name}"')

    def _holder_of_new_name(self) -> Table | None:
        holder = self.state.named(self._rename.new_name)
        if holder is None:
            if self._rename.replaces and self._step == pb.RenameTable.STEP_BEGIN:
                raise NotFound(f'table "{self._rename.new_name}" has been dropped')
            return None
        if holder.id != self._rename.replaces:
            raise AlreadyExists(f"{holder.spec.label} already exists")
        return self.state.table(holder.id, _READY)

    def _switch(self, table: Table) -> None:
        state = self.state
        rename = self._rename
        replaced = self._replaced
        state.drop(table.id)
        if replaced:
            replaced.rename = rename
            state.set_stage(replaced, pb.STAGE_REPLACED)
        lineage = replaced.lineage if replaced else rename.new_id
        table.take_name(rename.new_name, rename.new_id, lineage)
        table.stage = pb.STAGE_READY
        table.rename = None
        if steps := table.steps:  # The pushes that wait in it get `NotFound`.
            table.steps = SyncSteps(steps.trainers)
            table.record[Field.HELD_BYTES] = 0
            steps.announce()
        # Under another name's label, its counters would seem to leap.
        table.forget_counts()
        table.searches = SearchCounts()
        state.add(table)
        _logger.info('renamed "%s" to "%s"', rename.old_name, rename.new_name)
