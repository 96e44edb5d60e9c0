"""The manifest: what a checkpoint holds, in JSON that carries its own checksum."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from google.protobuf import json_format

from embank.tables.cursors import TableCursor, parse_cursor
from embank_kernels.checks import as_finite, as_flag, as_integer
from embank_kernels.errors import DataLoss, InvalidArgument
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.modes import Mode, decode_mode, encode_mode
from embank_protos.codecs.specs import decode_spec, encode_spec
from embank_protos.limits import MAX_SHARDS
from embank_protos.spec import TableSpec, check_name
from embank_protos.v1 import table_pb2 as pb

# A checkpoint has the lowest version that can express it, so that older releases load all they can.
_FIRST_VERSION = 1
_SECOND_VERSION = 2  # Adds tables with `shards`.
_THIRD_VERSION = 3  # Adds the ages of rows, and the ids that wait for admission.
_FOURTH_VERSION = 4  # Adds deltas.
_FIFTH_VERSION = 5  # Adds tables with a `storage`, and tables of int8.
_LATEST_VERSION = _FIFTH_VERSION
# Every file that a save makes, but for the manifest. No other name is ever opened or removed.
FILE_NAME = re.compile(r"embank-[0-9a-f]{16}-[0-9]{6,}\.(safetensors|extra|manifest)")
_FORMAT = "embank checkpoint"
_MOST_SECONDS = 2.0**53
_UNREADABLE = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    SystemError,  # From protobuf, for a key with half a surrogate pair.
    json_format.ParseError,
)


@dataclass(frozen=True)
class SavedFile:
    name: str
    bytes: int
    xxh3_64: str


@dataclass(frozen=True)
class Tracking:
    """Where the save stood in a table's changes. A *part* is what one shard holds of the table."""

    cursor: TableCursor
    clocks: list[float]  # For each part, the moment of the rows' ages. Empty if they have none.


@dataclass(frozen=True)
class Delta:
    """What a table's chunks need beside them, if they hold only the rows that changed."""

    base: str  # Its name in the parent.
    removed: list[SavedFile]  # Ids whose rows in the parent do not count.
    whole_parts: list[int]  # The chunks have all rows of these, so the parent's do not count.


@dataclass(frozen=True)
class SavedTable:
    spec: TableSpec
    hyperparameters: dict[str, Hyperparameter]
    mode: Mode | None  # None if nobody chose one.
    chunks: list[SavedFile]
    has_ages: bool = False  # Whether the chunks hold each row's age.
    waiting: list[SavedFile] = field(default_factory=list)
    tracking: Tracking | None = None
    delta: Delta | None = None
    # What a delta builds on, nearest first. No manifest has this: `chain.py` fills it in.
    bases: tuple["Layer", ...] = ()

    @property
    def has_usage(self) -> bool:
        return self.has_ages or bool(self.waiting)

    @property
    def row_files(self) -> list[SavedFile]:
        """Its chunks and its files of removed ids, without those of its bases."""
        return self.chunks + (self.delta.removed if self.delta else [])


class Layer(NamedTuple):
    """A table as one checkpoint of a chain has it."""

    folder: Path
    table: SavedTable


@dataclass(frozen=True)
class Parent:
    path: str  # Relative to the delta's folder.
    xxh3_64: str  # The checksum on the first line of its manifest.


@dataclass(frozen=True)
class Manifest:
    tables: list[SavedTable]
    extra: SavedFile | None
    parent: Parent | None = None
    xxh3_64: str = ""  # Known once it has been read from a file.


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def damaged(path: Path, why: object) -> DataLoss:
    return DataLoss(f"{path} is damaged: {why}")


def encode_manifest(manifest: Manifest) -> bytes:
    fields: dict[str, Any] = {
        "format": _FORMAT,
        "version": max(map(_version_for, manifest.tables), default=_FIRST_VERSION),
        "tables": [_encode_table(table) for table in manifest.tables],
        "extra": None if manifest.extra is None else vars(manifest.extra),
    }
    if manifest.parent:
        fields["parent"] = vars(manifest.parent)
    return _sealed(json.dumps(fields, indent=1).encode().removeprefix(b"{\n") + b"\n")


def decode_manifest(data: bytes, path: Path) -> Manifest:
    # The checksum comes before the version, so that a flipped bit never looks like a new format.
    if _sealed(data.partition(b"\n")[2]) != data:
        raise damaged(path, "its checksum does not match")
    try:
        fields = json.loads(data)
        kind, version = fields["format"], fields["version"]
        if kind != _FORMAT:
            raise InvalidArgument(f"format is {kind!r:.40}, but must be {_FORMAT!r}")
        if as_integer("version", version, _FIRST_VERSION) <= _LATEST_VERSION:
            return _decode(fields)
    except _UNREADABLE as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from None
    raise InvalidArgument(
        f"{path} has format version {version}, but this embank reads up to {_LATEST_VERSION}; "
        "upgrade it"
    )


def _version_for(table: SavedTable) -> int:
    if table.spec.needs_late_format:
        return _FIFTH_VERSION
    if table.delta:
        return _FOURTH_VERSION
    if table.has_usage:
        return _THIRD_VERSION
    return _SECOND_VERSION if table.spec.shards else _FIRST_VERSION


def _sealed(rest: bytes) -> bytes:
    """Put the first line, which opens the JSON object with the checksum, before the rest."""
    return b'{"xxh3_64": "%s",\n%s' % (checksum(rest).encode(), rest)


def _encode_table(table: SavedTable) -> dict[str, Any]:
    spec = encode_spec(table.spec)
    mode = None
    if table.mode is not None:
        mode = json_format.MessageToDict(encode_mode(table.mode), preserving_proto_field_name=True)
    fields: dict[str, Any] = {
        "spec": json_format.MessageToDict(spec, preserving_proto_field_name=True),
        "hyperparameters": table.hyperparameters,
        "mode": mode,
        "chunks": [vars(chunk) for chunk in table.chunks],
    }
    if table.has_ages:
        fields["has_ages"] = True
    if table.waiting:
        fields["waiting"] = [vars(file) for file in table.waiting]
    if tracking := table.tracking:
        fields["tracking"] = {"cursor": tracking.cursor.text(), "clocks": tracking.clocks}
    if delta := table.delta:
        fields["delta"] = vars(delta) | {"removed": [vars(file) for file in delta.removed]}
    return fields


def _decode(fields: dict[str, Any]) -> Manifest:
    tables = [_decode_table(table) for table in fields["tables"]]
    if len({table.spec.name for table in tables}) < len(tables):
        raise InvalidArgument("two tables have one name")
    parent = _decode_parent(fields["parent"]) if "parent" in fields else None
    if (parent is not None) != any(table.delta for table in tables):
        raise InvalidArgument("it must have a parent exactly if some table is a delta")
    extra = None if fields["extra"] is None else _decode_file(fields["extra"])
    return Manifest(tables, extra, parent, fields["xxh3_64"])


def _decode_parent(fields: dict[str, Any]) -> Parent:
    path = fields["path"]
    if b"\0" in os.fsencode(path) or Path(path).is_absolute():
        raise InvalidArgument(f"the parent's path is {path!r:.80}, but must be a relative path")
    return Parent(path, fields["xxh3_64"])


def _decode_table(fields: dict[str, Any]) -> SavedTable:
    spec = decode_spec(json_format.ParseDict(fields["spec"], pb.TableSpec()))
    rule = spec.rule
    mode = fields["mode"]
    has_ages = as_flag("has_ages", fields.get("has_ages", False))
    if "delta" in fields and spec.evicts and not has_ages:
        raise InvalidArgument(f"{spec.label} is a delta and evicts, so it must have ages")
    if has_ages and not spec.evicts:
        raise InvalidArgument(f"{spec.label} has ages, but neither max_rows nor expire_after")
    tracking = _decode_tracking(fields["tracking"], spec) if "tracking" in fields else None
    return SavedTable(
        spec,
        rule.changed(rule.hyperparameters, fields["hyperparameters"]) if rule else {},
        None if mode is None else decode_mode(json_format.ParseDict(mode, pb.UpdateMode())),
        [_decode_file(chunk) for chunk in fields["chunks"]],
        has_ages,
        [_decode_file(file) for file in fields.get("waiting", [])],
        tracking,
        _decode_delta(fields["delta"], tracking) if "delta" in fields else None,
    )


def _decode_tracking(fields: dict[str, Any], spec: TableSpec) -> Tracking:
    cursor = parse_cursor("cursor", fields["cursor"])
    parts = as_integer("the number of the cursor's parts", len(cursor.parts), 1, MAX_SHARDS)
    clocks = [as_finite("a clock", clock) for clock in fields["clocks"]]
    wanted = parts if spec.evicts else 0
    if len(clocks) != wanted or not all(0 <= clock <= _MOST_SECONDS for clock in clocks):
        raise InvalidArgument(f"{spec.label} must have {wanted} clocks, each from 0 to 2**53")
    return Tracking(cursor, clocks)


def _decode_delta(fields: dict[str, Any], tracking: Tracking | None) -> Delta:
    if tracking is None:
        raise InvalidArgument("a table that is a delta must have `tracking`")
    check_name(fields["base"])
    last_part = len(tracking.cursor.parts) - 1
    return Delta(
        fields["base"],
        [_decode_file(file) for file in fields["removed"]],
        [as_integer("a part", part, 0, last_part) for part in fields["whole_parts"]],
    )


def _decode_file(fields: dict[str, Any]) -> SavedFile:
    if not FILE_NAME.fullmatch(name := fields["name"]):
        raise InvalidArgument(f"{name!r} is not the name of a checkpoint's file")
    return SavedFile(name, as_integer("bytes", fields["bytes"], 0), fields["xxh3_64"])
