"""Keeping the shards' hyperparameters equal to those in an optimizer's `param_groups`.

The groups are plain dicts, which schedulers write to without notice. So every step compares each
value, by identity, with the object that was there at the last step, in one pass that makes no
Python call for each table. Only values that are new, or that can change in place as a tensor can,
are checked and compared with what the shards have.
"""

import math
import operator
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables.catalog import Catalog
from embank.tables.hyperparameters import change_hyperparameters
from embank.tables.integrity import ready_everywhere
from embank.torch.ranks import launched_size
from embank_kernels.errors import Error, InvalidArgument, NotFound, about
from embank_kernels.optim.rule import Hyperparameter, Rule
from embank_protos.codecs.modes import Sync
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.v1 import table_pb2 as pb

_UNKNOWN = object()
_IMMUTABLE = frozenset((float, int))


class ShardHyperparameters:
    """For each group's table, the hyperparameters that its shards are known to have."""

    def __init__(self, session: Session, tables: Sequence[TableRef]) -> None:
        self._session = session
        self._tables = tables
        self._sent: list[dict[str, object]] = [{} for _ in tables]
        self._sent_to: list[int | None] = [None] * len(tables)  # Their identities.
        self._generation: object = None  # That of `TableRef` when the ids were last compared.
        # For each hyperparameter of each table: its group, its name, and its value last time.
        self._groups: list[int] = []
        self._names: list[str] = []
        self._seen: list[object] = []

    def fetch(self) -> list[pb.TableInfo]:
        """Ask the shards about the tables whose values are not known, and return the answers."""
        generation = TableRef.generation
        stale = [n for n, table in enumerate(self._tables) if table.identity != self._sent_to[n]]
        session = self._session
        asked = [self._tables[number] for number in stale]
        infos = session.on_one_cluster(lambda: _describe(session, asked)) if asked else []
        for number, info in zip(stale, infos, strict=True):
            self._tables[number].update(info, session.shards)
            rule_of(self._tables[number])
        for number, info in zip(stale, infos, strict=True):
            self._sent[number] = dict(decode_hyperparameters(info.hyperparameters))
            self._sent_to[number] = self._tables[number].identity
        if stale:
            self._groups = [number for number, sent in enumerate(self._sent) for _ in sent]
            self._names = [name for sent in self._sent for name in sent]
            self._seen = [_UNKNOWN] * len(self._names)
        self._generation = generation
        return infos

    def forget(self) -> None:
        self._sent_to = [None] * len(self._tables)
        self._generation = None

    def send(self, param_groups: list[dict[str, Any]]) -> None:
        """Send all that differs, in one round trip. A name that a group lacks is left alone."""
        if self._generation is not TableRef.generation:
            self.fetch()
        groups = map(param_groups.__getitem__, self._groups)
        values: list[Any] = list(map(dict.get, groups, self._names, self._seen))
        changes: dict[TableRef, dict[str, Hyperparameter]] = {}
        changed: list[tuple[dict[str, object], str, Hyperparameter]] = []
        for place in compress(count(), map(operator.is_not, values, self._seen)):
            number = self._groups[place]
            name = self._names[place]
            table = self._tables[number]
            value = values[place]
            if type(value) is not float or not -math.inf < value < math.inf:
                if not _is_immutable(value):
                    values[place] = _UNKNOWN
                value = _typed(table, name, value)
            if value != self._sent[number][name]:
                changes.setdefault(table, {})[name] = value
                changed.append((self._sent[number], name, value))
        if changes:
            try:
                change_hyperparameters(self._session, changes, stacklevel=1)
            except BaseException:
                # Some shards may have the new values, so even the old ones must be sent again.
                for sent, name, _ in changed:
                    sent[name] = _UNKNOWN
                self._seen = [_UNKNOWN] * len(values)
                raise
            for sent, name, value in changed:
                sent[name] = value
        self._seen = values


def rule_of(table: TableRef) -> Rule:
    if (rule := table.spec.rule) is None:
        raise InvalidArgument(f"{table.spec.label} has been replaced by a frozen table")
    return rule


def trainers_of(table: TableRef) -> int:
    """How many trainers push to it, as far as its mode or `$WORLD_SIZE` tells."""
    if isinstance(table.mode, Sync):
        return table.mode.trainers
    return launched_size()


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return _IMMUTABLE.issuperset(map(type, value))
    return isinstance(value, float | int)


def _typed(table: TableRef, name: str, value: object) -> Hyperparameter:
    rule = rule_of(table)
    try:
        return rule.typed({name: value})[name]
    except Error as error:
        raise about(table.spec.label, error) from None


def _describe(session: Session, tables: list[TableRef]) -> list[pb.TableInfo]:
    """One round trip, and a further one for each table that is being loaded, or is lost."""
    ready: dict[int, pb.TableInfo] = {}
    if len(tables) > 1:
        ready = {info.lineage: info for info in ready_everywhere(session).values()}
    infos = []
    for table in tables:
        info = ready.get(table.lineage) or Catalog(session).find(table.spec.name)
        if info is None or info.lineage != table.lineage:
            raise NotFound(f"{table.spec.label} has been dropped")
        infos.append(info)
    return infos
