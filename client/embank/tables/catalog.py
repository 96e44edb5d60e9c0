"""Creating, finding, replacing, renaming and dropping tables, with no coordinator but shard 0.

Shard 0 decides which table has a name, and its stage there is the stage of the whole table.

- Create and drop: `stages` has the steps.
- Replace, for a load: put a placeholder under the name on shard 0, drop the old table, and create
  the new one with the old lineage, which open handles follow.
- Rename: record it on shard 0, and then go through the steps in `renaming`.

`modes` keeps the update mode the same on all shards.

Invariant: a table that is READY on shard 0 exists on every shard, if only as an empty entry. A
shard that lacks it has lost data, which `integrity` reports.

Every step is idempotent, so any client finishes a creation, a rename or a drop that it meets. A
FILLING or LOADING table needs rows that only its writer has. Others wait while its count of writes
grows, and take the writer for dead when that stalls. table.proto specifies the same order.
"""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Set
from typing import Concatenate, ParamSpec, TypeVar

from embank.rpc.deadline import sleep_before_retry
from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk, modes, renaming, stages
from embank.tables.integrity import describe_table, ready_everywhere, warn_of_losses, whole_table
from embank.tables.placer import Placement, Placer, check_storage_is_offered
from embank.tables.stages import Fill
from embank_kernels.checks import as_flag
from embank_kernels.dtypes import FLOAT32
from embank_kernels.errors import (
    AlreadyExists,
    Error,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unavailable,
)
from embank_kernels.init import Constant
from embank_protos.codecs.modes import Mode, encode_mode
from embank_protos.codecs.specs import decode_spec, differences
from embank_protos.spec import TableSpec, check_name, default_seed
from embank_protos.v1 import shard_pb2
from embank_protos.v1 import table_pb2 as pb

_STALL_SECONDS = 10.0
_POLL_SECONDS = 0.05

P = ParamSpec("P")
T = TypeVar("T")


def _on_one_cluster(
    method: Callable[Concatenate["Catalog", P], T],
) -> Callable[Concatenate["Catalog", P], T]:
    """Run a method in `Session.on_one_cluster`, which begins it again after a move.

    Tables move only while none is half created or dropped, so beginning again repeats nothing.
    """

    @functools.wraps(method)
    def whole(catalog: "Catalog", /, *arguments: P.args, **options: P.kwargs) -> T:
        session = catalog._session  # noqa: SLF001
        return session.on_one_cluster(lambda: method(catalog, *arguments, **options))

    return whole


class Catalog:
    """The tables by name, as one session sees them. It has no state of its own."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._namespace = session.settings.namespace

    @_on_one_cluster
    def open(self, name: str) -> TableRef:
        check_name(name)
        if (info := self.find(name)) is None:
            raise self._missing(name)
        return self._bind(info)

    @_on_one_cluster
    def find(self, name: str) -> pb.TableInfo | None:
        """The table of that name once it is ready, finishing what another client left half done."""
        while (info := self._settled(name)) and info.stage != pb.STAGE_READY:
            if info.stage != pb.STAGE_CREATING:
                raise _incomplete(info)
            with contextlib.suppress(NotFound):
                stages.complete(self._session, info, None)
        return info

    @_on_one_cluster
    def create(
        self, spec: TableSpec, mode: Mode | None, exist_ok: bool, fill: Fill | None
    ) -> TableRef:
        """Create a table, or open an equal one. Only the creator that wins calls `fill`."""
        if mode is not None:
            encode_mode(mode)  # Validate it before anything is created.
        exist_ok = as_flag("exist_ok", exist_ok)
        stage = pb.STAGE_FILLING if fill else pb.STAGE_CREATING
        while True:
            info = self._settled(spec.name)
            mine = False
            if info and info.stage == pb.STAGE_LOADING:
                raise _incomplete(info)
            with contextlib.suppress(NotFound):  # Dropped meanwhile, so start again.
                if info and info.stage == pb.STAGE_FILLING:
                    stages.drop(self._session, info.id)  # Its creator has died.
                    continue
                if info is None:
                    info, mine = stages.propose(self._session, spec, self.place(spec), mode, stage)
                if mine:
                    return self._complete_or_undo(info, fill)
                if info.stage in (pb.STAGE_CREATING, pb.STAGE_READY):
                    _check_equal(info, spec, exist_ok)
                    return self._adopt(info, mode)

    @_on_one_cluster
    def replace(
        self, spec: TableSpec, placement: Placement, mode: Mode | None, fill: Fill
    ) -> TableRef:
        """Drop the table of that name, if any, and fill a new one that open handles go on with.

        With `mode=None` it keeps the old table's. If `fill` raises, the new table stays unusable.
        """
        olds = [info for info in self.after_any_rename(spec.name) if info]
        lineage, replaces = (olds[0].lineage, olds[0].id) if olds else (0, 0)
        kept = olds[0].mode if olds and olds[0].HasField("mode") else None

        def take_name(new: TableSpec, where: Placement, replaces: int) -> pb.TableInfo:
            info, mine = stages.propose(
                self._session, new, where, mode or kept, pb.STAGE_LOADING, lineage, replaces
            )
            if not mine:
                raise AlreadyExists(f"{spec.label} was created by another client during the load")
            return info

        # A placeholder of one element keeps the name on shard 0 while the old table is dropped.
        # Open handles then wait, a load that dies leaves a trace, and the old and the new rows
        # need not fit in memory together.
        if olds:
            placeholder = TableSpec(
                name=spec.name,
                dim=1,
                rows=1,
                dtype=FLOAT32,
                master_weights=False,
                init=Constant(0),
                seed=0,
                rule=None,
            )
            replaces = take_name(placeholder, (), replaces).id
            for id in {old.id for old in olds}:
                stages.drop(self._session, id)
        info = take_name(spec, placement, replaces)
        stages.complete(self._session, info, fill)
        return self._bind(info)

    @_on_one_cluster
    def drop(self, name: str) -> None:
        check_name(name)
        self.after_any_rename(name)
        # Ask all shards: one may have a table that a rename replaced, and that shard 0 has
        # forgotten.
        shards = self._session.cluster.describe(name)
        if not (ids := {info.id for shard in shards for info in shard.tables}):
            raise self._missing(name)
        for id in ids:
            stages.drop(self._session, id)
        for ref in self._refs_named(name):
            self._forget(ref)

    def rename(self, old: str, new: str, replace: bool) -> None:
        """Rename a table. Finishing the same rename after it was cut short counts as success."""
        check_name(old)
        check_name(new)
        if old == new:
            raise InvalidArgument(f'both names are "{old}", but the new one must differ')
        handles_of_old = self._refs_named(old)
        self._rename(old, new, replace)
        for ref in handles_of_old:
            self._forget(ref)
        for ref in self._refs_named(new):
            with contextlib.suppress(NotFound):  # It is of an earlier table of that name.
                ref.refresh()

    @_on_one_cluster
    def _rename(self, old: str, new: str, replace: bool) -> None:
        names = self._namespace.full_name(old), self._namespace.full_name(new)
        is_begun = False
        while True:
            if first := self.describe(new)[0]:
                is_begun |= (first.rename.old_name, first.rename.new_name) == names
            target = self.find(new)
            source = self.find(old)
            if source is None and is_begun:
                break
            if source is None:
                raise self._missing(old)
            if target:
                _check_replaceable(target, source, replace)
            rename = pb.Rename(
                table=source.id,
                old_name=names[0],
                new_id=secrets.randbits(64) or 1,
                new_name=names[1],
                replaces=target.id if target else 0,
            )
            try:
                renaming.begin(self._session, rename)
            except (NotFound, AlreadyExists):  # Another client came first, so look again.
                continue
            renaming.finish(self._session, rename)
            break

    @_on_one_cluster
    def purge(self, forget: list[str]) -> None:
        """Purge every shard, after finishing any drop or rename that may have left rows."""
        for info in self._session.cluster.describe_all_namespaces()[0].tables:
            if info.HasField("rename"):
                renaming.finish(self._session, info.rename)
            elif info.stage == pb.STAGE_DROPPING:
                stages.drop(self._session, info.id)
        with bulk.explaining_old_shards("purge"):
            self._session.change_each(shard_pb2.ChangeRequest(purge=shard_pb2.Purge(forget=forget)))

    @_on_one_cluster
    def names(self, parameters: bool) -> list[str]:
        shards = self._session.cluster.describe(all_tables=True)
        warn_of_losses(self._session, shards)
        ready = (info.spec for info in shards[0].tables if info.stage == pb.STAGE_READY)
        return sorted(spec.name for spec in ready if spec.HasField("parameter") == parameters)

    @_on_one_cluster
    def describe(self, name: str) -> list[pb.TableInfo | None]:
        """What each shard has under that name."""
        return describe_table(self._session, name)

    @_on_one_cluster
    def after_any_rename(self, name: str) -> list[pb.TableInfo | None]:
        """As `describe`, once it has finished a rename from or to that name."""
        while (first := (infos := self.describe(name))[0]) and first.HasField("rename"):
            renaming.finish(self._session, first.rename)
        return infos

    @_on_one_cluster
    def whole(self, name: str) -> list[pb.TableInfo | None]:
        """As `describe`, but it raises if a shard has lost the table, and aligns its modes."""
        decided = None
        while True:
            infos = whole_table(self._session, name)
            if not (ready := _if_ready(infos)) or not modes.dissenters(ready):
                return infos
            # Shard 0 is asked first, so one round of answers may show it before a change of mode
            # and the others after. Copying its mode then would undo the change, and restart their
            # steps. So act only when two rounds in a row agree.
            if decided != (ready[0].id, ready[0].mode):
                decided = ready[0].id, ready[0].mode
                continue
            try:
                modes.settle(self._session, ready)
            except NotFound:  # It was dropped or loaded meanwhile.
                continue
            except PermissionDenied:  # A reader cannot push, so no mode bears on it.
                return infos

    def _missing(self, name: str) -> NotFound:
        return NotFound(f'there is no table or parameter "{name}"{self._namespace.where}')

    def _refs_named(self, name: str) -> list[TableRef]:
        return [ref for ref in list(self._session.table_refs.values()) if ref.spec.name == name]

    def _forget(self, ref: TableRef) -> None:
        ref.mark_dropped()
        self._session.table_refs.pop(ref.lineage, None)

    @_on_one_cluster
    def _ready_ids(self) -> Set[int]:
        return ready_everywhere(self._session).keys()

    @_on_one_cluster
    def _successor(self, name: str) -> tuple[pb.TableInfo, int] | None:
        """As `find`, but it sends no change: a push calls this with the queue's lock held."""
        info = self._settled(name, may_change=False)
        if info and info.stage in stages.WITH_A_WRITER:
            raise _incomplete(info)
        if info is None or info.stage != pb.STAGE_READY:
            return None
        if ref := self._session.table_refs.get(info.lineage):
            modes.warn_if_steps_ended(ref, info)
        return info, self._session.shards

    def _settled(self, name: str, may_change: bool = True) -> pb.TableInfo | None:
        """Shard 0's table, once any writer has finished or stalled.

        With `may_change`, it finishes a drop, a rename or a change of mode that is under way.
        Without, it waits for the change of mode, and raises if that stalls.
        """
        patience = min(_STALL_SECONDS, self._session.settings.timeout / 2)
        clock = self._session.cluster.watchdog  # It leaves out pauses of this process.
        progress = None
        deadline = 0.0
        while True:
            infos = self.whole(name) if may_change else whole_table(self._session, name)
            first = infos[0]
            if first and first.stage == pb.STAGE_DROPPING and may_change:
                stages.drop(self._session, first.id)
                continue
            if first and first.HasField("rename") and may_change:
                with contextlib.suppress(PermissionDenied):  # A reader leaves it to a writer.
                    renaming.finish(self._session, first.rename)
                    continue
            if first and first.stage == pb.STAGE_RENAMING:
                return None
            ready = _if_ready(infos)
            modes_differ = ready and not may_change and modes.dissenters(ready)
            if first is None or not (modes_differ or first.stage in stages.WITH_A_WRITER):
                return first
            writes = [(info.id, 0 if ready else info.writes) if info else None for info in infos]
            if writes != progress:
                progress = writes
                deadline = clock.time + patience
            elif clock.time > deadline:
                if modes_differ:
                    raise modes.disagreement(ready)
                return first
            sleep_before_retry(_POLL_SECONDS, f'the load or change of "{name}" did not end')

    def place(self, spec: TableSpec) -> Placement:
        """The shards for a new table. It refuses a `storage` that any shard lacks."""
        if spec.shards is None and spec.storage == "memory":
            return ()
        shards = self._session.cluster.describe()
        if spec.storage != "memory":
            for shard in shards:
                check_storage_is_offered(shard, spec)
        return Placer(shards).place(spec)

    def _adopt(self, info: pb.TableInfo, mode: Mode | None) -> TableRef:
        """Open a table that another client created, and finish creating it if need be."""
        if info.stage == pb.STAGE_CREATING:
            stages.complete(self._session, info, None)
        elif mode is None:
            return self._bind(info)
        infos = self._ready(info)
        if mode is not None and modes.choose(self._session, infos, mode):
            infos = self._ready(info)  # Another client may have set a mode at the same time.
        return self._bind(infos[0])

    def _ready(self, info: pb.TableInfo) -> list[pb.TableInfo]:
        """That table as each shard has it now."""
        infos = _if_ready(self.whole(info.spec.name))
        if not infos or infos[0].id != info.id:
            raise NotFound(f'"{info.spec.name}" has been dropped')
        return infos

    def _complete_or_undo(self, info: pb.TableInfo, fill: Fill | None) -> TableRef:
        try:
            stages.complete(self._session, info, fill)
            return self._bind(info)
        except Error as error:
            if not isinstance(error, Unavailable):
                stages.drop(self._session, info.id)
            raise

    @property
    def _shards_now(self) -> int:
        """The number of shards. Unlike `Session.shards`, it never raises `Moved`.

        That would begin a creation again that has already succeeded.
        """
        return self._session.ticket.shards

    def _bind(self, info: pb.TableInfo) -> TableRef:
        """The session's one `TableRef` for this lineage, brought up to date."""
        ref = self.ref_of(info)
        ref.update(info, self._shards_now)
        return ref

    def ref_of(self, info: pb.TableInfo) -> TableRef:
        """The session's `TableRef` for this lineage, made from `info` if there is none."""
        table_refs = self._session.table_refs
        if (ref := table_refs.get(info.lineage)) is None:
            ref = TableRef(info, self._shards_now, self._successor, self._ready_ids)
            ref = table_refs.setdefault(info.lineage, ref)
        return ref


def _if_ready(infos: list[pb.TableInfo | None]) -> list[pb.TableInfo]:
    """From `whole_table`: every shard's, or none unless the table is READY."""
    is_ready = infos[0] is not None and infos[0].stage == pb.STAGE_READY
    return [info for info in infos if info and is_ready]


def differences_from(info: pb.TableInfo, spec: TableSpec) -> list[str]:
    """How an existing table differs from `spec`.

    A renamed table keeps the default seed of its old name, which does not count as a difference.
    """
    existing = decode_spec(info.spec)
    if info.renamed_from and spec.seed == default_seed(spec.name):
        spec = dataclasses.replace(spec, seed=existing.seed)
    return differences(existing, spec)


def _check_equal(info: pb.TableInfo, spec: TableSpec, exist_ok: bool) -> None:
    existing = decode_spec(info.spec)
    if found := differences_from(info, spec):
        raise AlreadyExists(f"{existing.label} already exists, and {'; '.join(found)}")
    if not exist_ok:
        raise AlreadyExists(f"{existing.label} already exists, and exist_ok is False")


def _check_replaceable(target: pb.TableInfo, source: pb.TableInfo, replace: bool) -> None:
    existing = decode_spec(target.spec)
    if not replace:
        raise AlreadyExists(f"{existing.label} already exists, and replace is False")
    decode_spec(source.spec).check_may_replace(existing)


def _incomplete(info: pb.TableInfo) -> NotFound:
    again = "run the load" if info.stage == pb.STAGE_LOADING else "create it"
    return NotFound(f'"{info.spec.name}" is incomplete, and nobody is filling it: {again} again')
