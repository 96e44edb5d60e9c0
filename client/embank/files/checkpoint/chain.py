"""A checkpoint with its ancestors.

A delta names its parent by a relative path and by the checksum of the parent's manifest, which
covers the checksums of all the parent's files. So a chain can be moved or copied as a whole, and a
parent that was replaced is never mistaken for the right one.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from embank.files.checkpoint.folder import MANIFEST, opened
from embank.files.checkpoint.manifest import Layer, Manifest, Parent, SavedTable, damaged
from embank_kernels.errors import DataLoss, NotFound

MOST_CHECKPOINTS = 200  # In one chain. Each takes a file descriptor while the chain is open.


class Chain(NamedTuple):
    manifest: Manifest  # Of the newest checkpoint. Its deltas have their `bases`.
    folders: list[Path]  # Newest first.


@contextlib.contextmanager
def opened_chain(folder: Path) -> Iterator[Chain]:
    """All its files stay until the block ends. A missing or altered parent raises `DataLoss`."""
    with contextlib.ExitStack() as stack:
        folders = [folder]
        manifests = [stack.enter_context(opened(folder))]
        while parent := manifests[-1].parent:
            child = folders[-1]
            if len(folders) == MOST_CHECKPOINTS:
                raise damaged(folder / MANIFEST, f"its chain is longer than {MOST_CHECKPOINTS}")
            folders.append(Path(os.path.normpath(child.resolve() / parent.path)))
            manifests.append(stack.enter_context(_opened_parent(folders[-1], parent, child)))
        older: dict[str, Layer] = {}
        for place, manifest in zip(reversed(folders), reversed(manifests), strict=True):
            tables = [_with_bases(place, table, older) for table in manifest.tables]
            older = {table.spec.name: Layer(place, table) for table in tables}
        yield Chain(dataclasses.replace(manifests[0], tables=tables), folders)


def as_parent(chain: Chain, child: Path) -> Parent:
    """How a delta in the folder `child` names the newest checkpoint of the chain."""
    path = os.path.relpath(chain.folders[0].resolve(), child.resolve())
    return Parent(path, chain.manifest.xxh3_64)


@contextlib.contextmanager
def _opened_parent(folder: Path, parent: Parent, child: Path) -> Iterator[Manifest]:
    need = f"{child} holds only the changes since the checkpoint in {folder}"
    with contextlib.ExitStack() as stack:
        try:
            manifest = stack.enter_context(opened(folder))
        except NotFound:
            raise DataLoss(f"{need}, which is missing; put it back in that place") from None
        if manifest.xxh3_64 != parent.xxh3_64:
            raise DataLoss(
                f"{need}, which has been replaced or altered: its manifest has the checksum "
                f"{manifest.xxh3_64}, but had {parent.xxh3_64!s:.16}"
            )
        yield manifest


def _with_bases(folder: Path, table: SavedTable, older: dict[str, Layer]) -> SavedTable:
    if table.delta is None:
        return table
    base = older.get(table.delta.base)
    if base is None or _form(base.table) != _form(table):
        why = f'{table.spec.label} builds on "{table.delta.base}", which its parent does not have'
        raise damaged(folder / MANIFEST, why)
    return dataclasses.replace(table, bases=(base, *base.table.bases))


def _form(table: SavedTable) -> tuple[int, int | None, bool]:
    """What all layers of a delta must agree on. Their chunks are checked as they are read."""
    parts = len(table.tracking.cursor.parts) if table.tracking else 0
    return parts, table.spec.rows, table.spec.evicts
