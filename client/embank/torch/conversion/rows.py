"""A converted table in a model's state dict: its rows, or a reference to them.

A reference is JSON in a tensor of bytes, so that every way of saving a state dict takes it. Loading
one writes nothing, and checks that the table is as it was. If it is the same table, also under a
new name, its counts of changes must be equal. If `client.load` has replaced it, it must have had no
update since, and a sample of rows must be equal. The sample has rows of the last step, in which an
older checkpoint differs.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from embank.tables.catalog import Catalog
from embank.tables.open_table import OpenTable
from embank.torch.arrays import as_tensor, to_host
from embank.torch.conversion.gradient import HeldGradient
from embank.torch.conversion.stand_in import StandIn
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.quantizing import WIDEST_RANGE
from embank_protos.spec import TableSpec

_SAMPLE_ROWS = 512
_PIECE_ELEMENTS = 1 << 22
_MARK = "embank_reference"


def saved(stand_in: StandIn) -> Tensor:
    """What a state dict holds under the weight's key: the rows, or a reference to them."""
    table = stand_in.open_table
    table.session.queue.flush()
    if not stand_in.has_reference:
        assert table.spec.rows
        with torch.inference_mode(False):  # There, tensors do not count their edits.
            rows = as_tensor(stand_in.table.read(np.arange(table.spec.rows))).to(stand_in.dtype)
            # The witness shares the rows' version counter, but does not keep their memory alive.
            witness = rows.detach()
            witness.data = rows.new_empty(0)
        stand_in.saved_rows = (witness, witness._version)  # noqa: SLF001
        return rows
    ids = _sample_ids(stand_in)
    reference = {
        _MARK: 1,
        "table": table.spec.name,
        **_history(table),
        "ids": ids.tolist(),
        "digest": _digest(stand_in, ids),
    }
    return as_tensor(np.frombuffer(json.dumps(reference).encode(), UINT8).copy())


def check_unedited(stand_ins: Sequence[StandIn]) -> None:
    """Refuse to go on if rows in a state dict were changed in place.

    A plain model's state dict is a view of its weights, so some code sets them through it. Here it
    is a copy, and the edit would be lost.
    """
    for stand_in in stand_ins:
        if stand_in.saved_rows is None:
            continue
        witness, version = stand_in.saved_rows
        if witness._version != version:  # noqa: SLF001
            stand_in.saved_rows = None
            raise InvalidArgument(
                f"the rows of {stand_in.label} were changed in place in a state dict, which holds "
                "only a copy of them; pass it to load_state_dict, or clone it before changing it"
            )


def load(stand_in: StandIn, key: str, value: object) -> None:
    """Raises `InvalidArgument`, with nothing written, if the value does not suit."""
    if not isinstance(value, Tensor):
        raise InvalidArgument(f"{key} is a {type(value).__name__}, but must be a tensor")
    if (reference := _reference_in(value)) is not None:
        _check_reference(stand_in, key, reference)
        return
    spec = stand_in.open_table.spec
    if value.dim() != 2 or value.shape[1] != spec.dim or spec.rows not in (None, len(value)):
        raise InvalidArgument(
            f"size mismatch for {key}: it has shape {tuple(value.shape)}, but {spec.label} has "
            f"{spec.rows or 'its'} rows of {spec.dim}"
        )
    check_finite(key, value, spec)
    stand_in.saved_rows = None
    stand_in.is_reloaded = stand_in.stamp.steps > 0
    for ids, values in pieces_of(value):
        stand_in.table.write(ids, values)


def pieces_of(weight: Tensor) -> Iterator[tuple[Array, Array]]:
    """Ids and rows, a few at a time, so that a weight on a GPU is not copied whole."""
    step = max(1, _PIECE_ELEMENTS // weight.shape[1])
    for start in range(0, len(weight), step):
        values = to_host(weight[start : start + step])
        yield np.arange(start, start + len(values), dtype=INT64), values


def check_finite(key: str, weight: Tensor, spec: TableSpec) -> None:
    """Refuse rows that the table could not hold."""
    dtype = getattr(torch, spec.read_type.name)
    if weight.is_meta:
        raise InvalidArgument(f"{key} is on the meta device, so it has no values")
    extremes = torch.stack(torch.aminmax(weight.detach()))
    if not extremes.to(dtype).isfinite().all():
        raise InvalidArgument(f"{key} has values that are not finite in {dtype}, the table's type")
    if spec.is_quantized:
        lowest, highest = (own.float().cpu().double() for own in weight.detach().aminmax(dim=1))
        if (highest - lowest > WIDEST_RANGE).any():
            raise InvalidArgument(
                f"{key} has a row that spans over {WIDEST_RANGE:.7g}, which int8 cannot hold"
            )


def _sample_ids(stand_in: StandIn) -> Array:
    table = stand_in.open_table
    spread = np.linspace(0, (table.spec.rows or _SAMPLE_ROWS) - 1, _SAMPLE_ROWS).astype(INT64)
    terms = HeldGradient(table, stand_in.last_pushed).total().terms
    pushed = np.unique(np.concatenate([term.ids for term in terms]))
    return np.union1d(spread, pushed[:: len(pushed) // _SAMPLE_ROWS + 1])


def _digest(stand_in: StandIn, ids: Array) -> str:
    return xxhash.xxh3_128_hexdigest(stand_in.table.read(ids).tobytes())


def _history(table: OpenTable) -> dict[str, int]:
    table.info()  # It follows a load, and raises if the table is gone.
    infos = [info for info in Catalog(table.session).whole(table.spec.name) if info]
    return {
        "id": infos[0].id,
        "renamed_from": infos[0].renamed_from,
        "updates": sum(info.updates for info in infos),
        "writes": sum(info.writes for info in infos),
    }


def _reference_in(value: Tensor) -> dict[str, Any] | None:
    if value.dtype != torch.uint8 or value.dim() != 1:
        return None
    try:
        reference = json.loads(to_host(value).tobytes())
    except ValueError:
        return None
    return reference if isinstance(reference, dict) and reference.get(_MARK) == 1 else None


def _check_reference(stand_in: StandIn, key: str, reference: dict[str, Any]) -> None:
    table = stand_in.open_table
    table.session.queue.flush()
    now = _history(table)
    if reference["id"] in (now["id"], now["renamed_from"]):
        is_unchanged = all(now[count] == reference[count] for count in ("updates", "writes"))
    else:
        is_unchanged = not now["updates"]
    ids = np.array(reference["ids"], INT64)
    has_ids = table.spec.rows is None or ids.max() < table.spec.rows
    if not (is_unchanged and has_ids and _digest(stand_in, ids) == reference["digest"]):
        raise InvalidArgument(
            f'{key} is a reference to the table "{reference["table"]}", but {table.spec.label} '
            "does not hold the rows that it had then. First client.load the checkpoint that "
            "client.save wrote beside this state dict; or, to go on with the table as it is, "
            "remove that key and pass strict=False"
        )
