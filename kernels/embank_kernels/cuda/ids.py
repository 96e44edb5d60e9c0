"""Surveying a batch's ids and grouping them."""

from typing import Any

import cupy

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu, Pinned
from embank_kernels.cuda.grids import WARP, teams
from embank_kernels.dtypes import INT64
from embank_kernels.offsets import run_offsets
from embank_kernels.types import Groups, Survey

_IDS_A_TEAM = 32 * WARP
_MOST_TEAMS = 1024


def survey_source() -> str:
    return assemble(text_of("survey.cu"))


def survey(gpu: Gpu, ids: Any, offsets: Any) -> Survey:
    count = ids.size
    bags = len(offsets) - 1
    fields = len(Survey._fields)
    size = min(max(count, bags) // _IDS_A_TEAM + 1, _MOST_TEAMS)
    findings = Pinned(size * fields * INT64.itemsize)
    arguments = (findings.address, size, ids, count, offsets, bags)
    gpu.launch(gpu.kernel("survey", survey_source), teams(size, WARP), arguments)
    gpu.wait()
    least = findings.bytes.view(INT64).reshape(size, fields).min(axis=0).tolist()
    lowest, highest = (least[0], ~least[1]) if count else (0, -1)
    shortest = least[2] if bags else 0
    return Survey(lowest, highest, shortest, least[3], least[4])


def group(gpu: Gpu, ids: Any, offsets: Any) -> Groups:
    if not len(ids):
        return Groups(ids, cupy.zeros(1, INT64), ids, ids)
    entries = cupy.argsort(ids, kind="stable")
    ordered = ids[entries]
    bags = cupy.searchsorted(offsets[1:], entries, side="right")
    starts: Any = run_offsets(cupy, [ordered], len(ids))
    return Groups(ordered[starts[:-1]], starts, entries, bags)
