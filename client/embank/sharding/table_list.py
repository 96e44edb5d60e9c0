"""The tables of a batch, with all that does not change from step to step worked out once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.batched.formats import Formats
from embank_kernels.cpu.batched.splitting import Placements
from embank_kernels.dtypes import BOOL, FLOAT64, INT64, UINT64, Array
from embank_kernels.optim.clip import ClipByGlobalNorm, ClipByNorm
from embank_kernels.types import RowFormat, SpanKind
from embank_protos.codecs.modes import Sync
from embank_protos.spec import TableSpec

_MOST_LISTS = 256


class NormClips(NamedTuple):
    """The clips by norm of a list's tables, which only a client can apply."""

    limits: Array  # float64 (spans,); infinity where there is none
    is_global: Array  # bool (spans,)


def _norm_clips(specs: Sequence[TableSpec]) -> NormClips | None:
    clips = [spec.rule.clip if spec.rule else None for spec in specs]
    by_norm = [clip if isinstance(clip, ClipByNorm | ClipByGlobalNorm) else None for clip in clips]
    if not any(by_norm):
        return None
    limits = np.array([clip.limit if clip else np.inf for clip in by_norm], FLOAT64)
    return NormClips(limits, np.array([isinstance(clip, ClipByGlobalNorm) for clip in clips]))


class TableList:
    """The table of each span, with what a step needs of them cached in arrays.

    It is valid for as long as `generation` is `TableRef.generation`.
    """

    def __init__(self, refs: Sequence[TableRef]) -> None:
        self.generation = TableRef.generation
        self.refs = tuple(refs)
        self.ids = [ref.id for ref in refs]  # Before all else: see `TableRef.update`.
        self.specs = tuple(ref.spec for ref in refs)
        self.formats = Formats([RowFormat(spec.dtype, spec.dim) for spec in self.specs])
        self.holders = tuple(ref.shards for ref in refs)
        self.placements = Placements(self.holders)
        self.are_distinct = len(set(self.ids)) == len(refs)
        modes = {span: mode for span, ref in enumerate(refs) if isinstance(mode := ref.mode, Sync)}
        self.sync_spans = list(modes)
        # The span of the Sync table with the fewest ranks. A rank that is valid for it is valid for
        # all.
        self.narrowest_sync = min(modes, key=lambda span: modes[span].trainers, default=None)
        frozen = (span for span, spec in enumerate(self.specs) if spec.rule is None)
        self.first_frozen = next(frozen, None)
        self.norm_clips = _norm_clips(self.specs)
        # As lines of `Batch.spans`.
        self.id_line = np.array(self.ids, UINT64).view(INT64)
        self.unset_line = np.full(len(refs), -1, INT64)
        self.sum_line = np.full(len(refs), SpanKind.SUM, INT64)

    def label(self, span: int) -> str:
        return self.specs[span].label

    @functools.cached_property
    def stepping(self) -> dict[int, Array]:
        """For each shard that holds any Sync table, whether each span's table is one of those."""
        masks: dict[int, Array] = {}
        for span in self.sync_spans:
            for shard in self.holders[span]:
                if shard not in masks:
                    masks[shard] = np.zeros(len(self.refs), BOOL)
                masks[shard][span] = True
        return masks


class TableLists:
    """One client's cache of `TableList`s. Thread-safe."""

    def __init__(self, check: Callable[[TableRef], None]) -> None:
        """`check` refuses a table that the client may not use."""
        self._check = check
        self._lists: dict[tuple[TableRef, ...], TableList] = {}

    def of(self, refs: tuple[TableRef, ...]) -> TableList:
        known = self._lists.get(refs)
        if known is None or known.generation is not TableRef.generation:
            known = TableList(refs)
            for ref in refs:
                self._check(ref)
            if len(self._lists) >= _MOST_LISTS:
                self._lists = {}
            self._lists[refs] = known
        return known
