"""Whether the sources agree on their tables, settings and Sync steps, as a cut-over needs.

A *look* is one shard's answer to `Describe`. Those given here list all its tables.
"""

from collections.abc import Iterator
from typing import NamedTuple

from embank.resharding.side import Looks
from embank.tables import stages
from embank_protos.codecs.modes import decode_mode
from embank_protos.codecs.rules import decode_hyperparameters
from embank_protos.v1 import move_pb2, table_pb2


class Steps(NamedTuple):
    """The state of one Sync table's steps, on each shard that holds it."""

    name: str
    barriers: dict[int, move_pb2.Barrier]  # By shard.

    @property
    def first_unopened(self) -> tuple[int, int]:
        """The first round and step that no shard has begun: where the table can come to rest."""
        return max((each.round, each.step + each.open_steps) for each in self.barriers.values())

    @property
    def unlevel(self) -> str:
        """Why some shard is not yet at rest at `first_unopened`. Empty if all are."""
        end = self.first_unopened
        for each in self.barriers.values():
            if each.open_steps:
                return f'step {each.step} of "{self.name}" waits for {each.missing}'
        for shard, each in self.barriers.items():
            if (each.round, each.step) != end:
                lacked = f"step {each.step}" if each.round == end[0] else "the last rank's leave"
                return f'{lacked} of "{self.name}" has not reached shard {shard}'
        return ""


def steps_by_table(looks: Looks) -> dict[int, Steps]:
    tables: dict[int, Steps] = {}
    for look in looks:
        names = {info.id: info.spec.name for info in look.tables}
        for barrier in look.move_report.barriers:
            for table in barrier.tables:
                steps = tables.setdefault(table, Steps(names.get(table, ""), {}))
                steps.barriers[look.shard] = barrier
    return tables


def being_filled(looks: Looks) -> dict[tuple[int, str], int]:
    """By id and name, the tables that a load or a creator is filling, with their writes so far."""
    filling = (info for info in looks[0].tables if info.stage in stages.WITH_A_WRITER)
    writes = {(info.id, info.spec.name): 0 for info in filling}
    for info in (info for look in looks for info in look.tables):
        if (info.id, info.spec.name) in writes:
            writes[info.id, info.spec.name] += info.writes
    return writes


def differences(looks: Looks, earlier: Looks | None) -> Iterator[str]:
    """Describe each way in which the frozen sources disagree.

    `earlier` has the looks of the freeze before, if there was one.
    """
    firsts = {info.id: info for info in looks[0].tables}
    before = {info.id: info for info in earlier[0].tables} if earlier else {}
    for look in looks:
        own = {info.id: info for info in look.tables}
        for id, info in (firsts | own).items():
            if info.stage != table_pb2.STAGE_READY:
                stage = table_pb2.Stage.Name(info.stage).removeprefix("STAGE_").lower()
                yield f'"{info.spec.name}" is still {stage} on shard {look.shard}'
            elif id not in own or id not in firsts:
                yield f'"{info.spec.name}" is missing on shard {0 if id in own else look.shard}'
            elif look.shard:
                yield from _of_settings(look.shard, info, firsts[id], before.get(id, firsts[id]))
    for steps in steps_by_table(looks).values():
        (shard, first), *others = steps.barriers.items()
        if steps.unlevel:
            yield steps.unlevel
        for other, each in others:
            if (each.left, each.ranks, each.trainers) != (first.left, first.ranks, first.trainers):
                yield f'the ranks of "{steps.name}" differ between shards {shard} and {other}'


def _of_settings(
    shard: int, info: table_pb2.TableInfo, first: table_pb2.TableInfo, before: table_pb2.TableInfo
) -> Iterator[str]:
    def difference(what: str, here: object, there: object) -> str:
        return f'{what} of "{info.spec.name}" is {there} on shard 0, but {here} on shard {shard}'

    if info.mode != first.mode and decode_mode(info.mode) != decode_mode(first.mode):
        yield difference("the update mode", decode_mode(info.mode), decode_mode(first.mode))
    if info.placement != first.placement:
        yield difference("the placement", list(info.placement), list(first.placement))
    if info.hyperparameters != first.hyperparameters:
        here, there, then = (
            decode_hyperparameters(each.hyperparameters) for each in (info, first, before)
        )
        for name, value in there.items():
            # A value that has changed since the last freeze is on a schedule. Its trainer's next
            # change will reach all targets, so the difference is harmless.
            if here.get(name) != value and then.get(name) == value:
                yield difference(name, here.get(name), value)
