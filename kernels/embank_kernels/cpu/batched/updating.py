"""The CPU's update of many tables, each by the kernel of its own rule."""

from collections.abc import Sequence

import numpy as np

from embank_kernels.cpu.addresses import kernel_table
from embank_kernels.cpu.batched.arguments import BlocksIn, GroupsIn, overlaps
from embank_kernels.cpu.rows import Weights
from embank_kernels.cpu.threads import Threads
from embank_kernels.cpu.update import CpuUpdate
from embank_kernels.dtypes import BOOL, INT64, UINT8, Array
from embank_kernels.jit.builder import Builder
from embank_kernels.jit.compile import kernel
from embank_kernels.records import Field
from embank_kernels.types import SpanGroups, Terms


class CpuUpdates:
    """See `embank_kernels.device.Updates`."""

    def __init__(self, threads: Threads, updates: Sequence[CpuUpdate], records: Array) -> None:
        self._threads = threads
        self._records = records
        self._kernels = kernel_table(update.kernel for update in updates)
        self._scratch_bytes = max((update.scratch_bytes for update in updates), default=0)
        self._work_a_row = sum(update.work_a_row for update in updates) // max(len(updates), 1)
        self._run = _update()

    def __call__(self, active: Array, positions: Array, groups: SpanGroups, terms: Terms) -> Array:
        skipped = np.zeros(len(active), INT64)
        self._threads.split(
            self._run_part,
            len(positions),
            len(positions) * self._work_a_row,
            len(active),
            self._records,
            self._kernels,
            active,
            positions,
            *groups,
            *terms.blocks,
            *Weights.arguments(terms.weights),
            skipped,
        )
        return skipped

    def _run_part(self, first: int, last: int, *arguments: object) -> int:
        return self._run(first, last, np.empty(self._scratch_bytes, UINT8), *arguments)


@kernel
def _update(k: Builder) -> None:
    first = k.integer()
    last = k.integer()
    scratch = k.array(UINT8)
    count = k.integer()
    records = k.array(INT64)
    kernels = k.array(INT64)
    active = k.array(BOOL).view(UINT8)
    positions = k.array(INT64)
    groups = GroupsIn(k)
    blocks = BlocksIn(k, count)
    weights = Weights(k)
    skipped = k.array(INT64)
    for span, start, stop in overlaps(k, groups.first_groups, count, first, last):
        with k.when(active[span] > 0):
            record = k.pointer(records[span], INT64)
            table = (record + int(Field.OPERANDS), record + int(Field.SCALARS), positions)
            gradient = (*groups.of(span), *blocks.shares(span, weights, groups.origin(span)))
            skipped.add_atomically(
                span, k.call(kernels[span], start, stop, scratch, *table, *gradient)
            )
