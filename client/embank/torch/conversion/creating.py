"""Making the tables of a conversion, on rank 0, and finding them on the other ranks.

Rank 0's weights win, as under DDP. There may be no process group yet, so the other ranks watch the
catalog, and must not take a table of an earlier run for rank 0's. Under `Sync` they can tell: this
run's table has no update before they push. An earlier table without updates is replaced under its
open handles, before DDP's constructor lets any rank go on.
"""

import contextlib
import functools
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from embank.session import Session
from embank.sharding.table_ref import TableRef
from embank.tables import bulk
from embank.tables.catalog import Catalog, differences_from
from embank.tables.stages import Fill
from embank.tables.write_checks import checked_chunk
from embank.torch.conversion.rows import pieces_of
from embank_kernels.dtypes import INT64
from embank_kernels.errors import AlreadyExists, Error, NotFound, Unavailable
from embank_protos.codecs.modes import Mode, Sync, decode_mode
from embank_protos.spec import TableSpec
from embank_protos.v1 import table_pb2 as pb

IfExists = Literal["error", "keep", "overwrite"]
_POLL_SECONDS = 0.1
_WAIT_SECONDS = 1800.0  # For rank 0, unless a `Sync` says how long.


class Plan(NamedTuple):
    spec: TableSpec
    weight: Tensor
    padding_idx: int | None


def create_all(
    session: Session, plans: Sequence[Plan], mode: Mode | None, if_exists: IfExists, is_shared: bool
) -> list[TableRef]:
    """Create the tables. `is_shared` says that other ranks wait for them.

    If one cannot be made, those that had no table before are dropped again.
    """
    catalog = Catalog(session)
    exists = [_check_name(catalog, plan.spec, if_exists) for plan in plans]
    refs = []
    try:
        for plan, was_there in zip(plans, exists, strict=True):
            fill = functools.partial(_fill, session, plan)
            if if_exists == "overwrite" and was_there:
                refs.append(_overwrite(session, plan.spec, mode, fill, is_shared))
            else:
                refs.append(catalog.create(plan.spec, mode, if_exists == "keep", fill))
    except Error as error:
        for ref, was_there in zip(refs, exists, strict=False):
            if not was_there and not isinstance(error, Unavailable):
                catalog.drop(ref.spec.name)
        raise
    return refs


def _check_name(catalog: Catalog, spec: TableSpec, if_exists: IfExists) -> bool:
    """Returns whether it is taken."""
    if if_exists == "overwrite":
        return any(catalog.describe(spec.name))
    info = None
    with contextlib.suppress(NotFound):  # Its creator died, and `create` starts it again.
        info = catalog.find(spec.name)
    if info is None:
        return False
    if if_exists == "error":
        raise _taken(spec)
    _check_equal(info, spec)
    return True


def _fill(session: Session, plan: Plan, new: TableRef) -> None:
    spec, weight, padding_idx = plan
    if not weight.is_meta:
        pieces = pieces_of(weight)
    elif padding_idx is not None:
        pieces = iter([(np.array([padding_idx], INT64), np.zeros((1, spec.dim)))])
    else:
        return
    for ids, values in pieces:
        bulk.write(session, new, checked_chunk(spec, ids, values, None))


def _overwrite(
    session: Session, spec: TableSpec, mode: Mode | None, fill: Fill, is_shared: bool
) -> TableRef:
    catalog = Catalog(session)
    if not is_shared:  # Whoever else has the old table open is then told that it is gone.
        catalog.drop(spec.name)
        return catalog.create(spec, mode, False, fill)
    return session.on_one_cluster(lambda: catalog.replace(spec, catalog.place(spec), mode, fill))


def wait_for_all(
    session: Session, plans: Sequence[Plan], mode: Mode, if_exists: IfExists
) -> list[TableRef]:
    """On the other ranks: wait until rank 0 has created each table, and open it."""
    catalog = Catalog(session)
    patience = mode.timeout if isinstance(mode, Sync) else _WAIT_SECONDS
    refs = []
    for spec, _, _ in plans:
        deadline = time.monotonic() + patience
        while not _is_made(catalog, spec, mode, if_exists):
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"rank 0 has not made {spec.label} within {patience:g} s; every rank must call "
                    "convert with the same arguments"
                )
            time.sleep(_POLL_SECONDS)
        refs.append(catalog.open(spec.name))
    return refs


def _is_made(catalog: Catalog, spec: TableSpec, mode: Mode, if_exists: IfExists) -> bool:
    try:
        info = catalog.find(spec.name)
    except NotFound:
        return False
    if info is None:
        return False
    has_mode = decode_mode(info.mode) == mode
    if if_exists == "keep":
        _check_equal(info, spec)
        return has_mode
    is_trained = any(own and own.updates for own in catalog.describe(spec.name))
    is_earlier = isinstance(mode, Sync) and is_trained
    is_new = has_mode and not is_earlier and not differences_from(info, spec)
    if if_exists == "error" and not is_new:
        raise _taken(spec)
    return is_new


def _taken(spec: TableSpec) -> AlreadyExists:
    return AlreadyExists(
        f'{spec.label} already exists. Pass if_exists="keep" to go on with its rows, or '
        '"overwrite" to start again; or give this run a name or a namespace of its own'
    )


def _check_equal(info: pb.TableInfo, spec: TableSpec) -> None:
    if found := differences_from(info, spec):
        raise AlreadyExists(
            f"{spec.label} cannot be kept, because {'; '.join(found)}. Pass "
            'if_exists="overwrite" to start again, or give this run a name of its own'
        )
