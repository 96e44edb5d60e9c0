"""What the command that moves a cluster asks of a shard, beside its tables."""

import hashlib
import shutil
from collections.abc import Hashable

from embank_protos.v1 import move_pb2 as pb
from embank_protos.v1 import shard_pb2
from embank_server.state.state import State
from embank_server.tables.sync_steps import SyncSteps


def move_report(state: State, request: shard_pb2.DescribeRequest) -> pb.MoveReport:
    """Call under the lock."""
    move = state.move
    config = state.config
    now = state.now()
    report = pb.MoveReport(
        clock=now,
        unsteered_seconds=now - move.steered_at,
        reaches_decider=move.decider_fault == "",
        decider_fault=move.decider_fault,
        barriers=_barriers(state) if request.all_tables else (),
        needs_token=config.token_file is not None,
    )
    if config.data_dir:
        report.free_disk_bytes = shutil.disk_usage(config.data_dir).free
    if move.read_token:
        salt = request.to.move.to_bytes(8, "little")
        report.read_token_digest = hashlib.sha256(salt + move.read_token).digest()
    return report


def _barriers(state: State) -> list[pb.Barrier]:
    """One barrier for all the tables that stand alike, since each may list thousands of ranks."""
    sharing: dict[SyncSteps, list[int]] = {}
    for table in state.all_tables():
        if table.steps and table.is_held:
            sharing.setdefault(table.steps, []).append(table.id)
    barriers: dict[Hashable, pb.Barrier] = {}
    for steps, tables in sharing.items():
        key = steps if steps.held else steps.standing()
        if key not in barriers:
            ranks = sorted(steps.owners)
            barriers[key] = pb.Barrier(
                round=steps.round,
                step=steps.step,
                left=sorted(steps.left),
                ranks=ranks,
                trainers=[steps.owners[rank] for rank in ranks],
                open_steps=steps.open_steps,
                missing=steps.missing_text() if steps.held else "",
                awaited=steps.awaited_trainers() if steps.held else (),
            )
        barriers[key].tables.extend(tables)
    return list(barriers.values())
