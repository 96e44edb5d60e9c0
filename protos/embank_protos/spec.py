"""What a table is, checked the same way by clients and shards."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import ml_dtypes
import xxhash

from embank_kernels.checks import as_count, as_finite, as_flag, as_integer
from embank_kernels.dtypes import (
    INT8,
    INT64,
    TABLE_TYPES,
    DType,
    compute_type,
    read_type,
    stored_width,
)
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Constant, Init, Normal, Uniform, largest_magnitude
from embank_kernels.optim.rule import Rule
from embank_kernels.program.graph import Kind
from embank_kernels.quantizing import WIDEST_RANGE
from embank_protos import limits

NAME = re.compile(rf"[A-Za-z0-9_./-]{{1,{limits.MAX_NAME}}}")
# A shard's part of a table brings calls whatever its size. Counting that also spreads empty tables.
_LOAD_A_PART = 1 << 20
_MOST_EXPECTED_BYTES = 1 << 40  # So that a shard's load fits in 64 bits.
# What memory holds of a row behind the row cache: its place in the cache, and its address outside.
CACHED_ROW_BYTES = 12

StorageKind: TypeAlias = Literal["memory", "disk", "host"]


@dataclass(frozen=True)
class Column:
    """One array of a table. A row of it has `shape`: `(dim,)`, or `()` for one value a row."""

    dtype: DType
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class TableSpec:
    """What is fixed about a table when it is created. Making one validates it."""

    name: str
    dim: int
    rows: int | None
    dtype: DType
    master_weights: bool  # Only where there is a master copy: half precision, and not frozen.
    init: Init
    seed: int
    rule: Rule | None
    admit_after: int | None = None
    max_rows: int | None = None
    expire_after: float | None = None
    unknown: str = "init"
    parameter_shape: tuple[int, ...] | None = None
    shards: int | Literal["auto"] | None = None  # What was asked for, not what was chosen.
    storage: StorageKind = "memory"

    def __post_init__(self) -> None:
        check_name(self.name)
        self._set("dim", as_count("dim", self.dim, 1, limits.MAX_DIM))
        self._set("seed", as_integer("seed", self.seed, high=2**64 - 1) % 2**64)
        self._check_type()
        half = self.dtype != self.compute_type
        self._set(
            "master_weights",
            as_flag("master_weights", self.master_weights) and half and bool(self.rule),
        )
        self._check_first_values()
        self._check_rows()
        self._check_shards()
        self._check_storage()

    @functools.cached_property
    def compute_type(self) -> DType:
        return compute_type(self.dtype)

    @functools.cached_property
    def read_type(self) -> DType:
        """The type of the rows that callers get."""
        return read_type(self.dtype)

    @property
    def is_quantized(self) -> bool:
        return self.dtype == INT8

    @property
    def stored_width(self) -> int:
        """The elements of a row as it is stored, and as it travels in the table's own type."""
        return stored_width(self.dtype, self.dim)

    @property
    def exact_type(self) -> DType:
        """The type of the rows that updates work on."""
        return self.compute_type if self.master_weights else self.dtype

    @functools.cached_property
    def slots(self) -> dict[str, Column]:
        return {
            slot.name: Column(
                INT64 if slot.kind is Kind.COUNTER else self.compute_type,
                (self.dim,) if slot.kind is Kind.ELEMENT else (),
            )
            for slot in (self.rule.slots if self.rule else ())
        }

    @functools.cached_property
    def row_bytes(self) -> int:
        """The bytes of one row with its master copy and its slots."""
        element_bytes = self.dtype.itemsize
        if self.master_weights:
            element_bytes += self.compute_type.itemsize
        slot_bytes = sum(column.row_bytes for column in self.slots.values())
        return self.stored_width * element_bytes + slot_bytes

    @property
    def memory_row_bytes(self) -> int:
        """What a row counts against `--memory-limit`, without its id. For "host", on a GPU."""
        return self.row_bytes if self.storage == "memory" else CACHED_ROW_BYTES

    @functools.cached_property
    def disk_row_bytes(self) -> int:
        """What a row takes in a row file: its position, its parts in whole words, a checksum."""
        values = self.stored_width * self.exact_type.itemsize
        parts = (values, *(column.row_bytes for column in self.slots.values()))
        return INT64.itemsize * (2 + sum(-(-size // INT64.itemsize) for size in parts))

    @property
    def needs_late_format(self) -> bool:
        """Whether it takes version 7 of a data folder, and version 5 of a checkpoint."""
        return self.storage != "memory" or self.is_quantized

    @property
    def unknown_init(self) -> Init:
        """What gives the row that a lookup reads for an id that is not stored."""
        return Constant(0) if self.unknown == "zeros" else self.init

    @property
    def most_rows(self) -> int | None:
        """The most rows that it can have, or `None` if nothing bounds them."""
        return self.rows or self.max_rows

    @property
    def evicts(self) -> bool:
        """Whether it keeps the time of each row's last update."""
        return bool(self.max_rows or self.expire_after)

    @property
    def counts_pushes(self) -> bool:
        """Whether ids wait for admission."""
        return (self.admit_after or 1) > 1

    @property
    def label(self) -> str:
        """How messages name the table, such as `table "users"`."""
        return f'{"table" if self.parameter_shape is None else "parameter"} "{self.name}"'

    def share_of_max_rows(self, shard: int, shards: int) -> int | None:
        """The most rows that a shard keeps, counting only the shards that hold the table."""
        if self.max_rows is None:
            return None
        if self.max_rows < shards:
            raise InvalidArgument(
                f"{self.label}: max_rows is {self.max_rows}, but it is divided among {shards} "
                f"shards, so it must be at least {shards}"
            )
        return self.max_rows // shards + (shard < self.max_rows % shards)

    def check_placement(self, placement: Sequence[int], shards: int) -> None:
        """Refuse a list of the shards that hold the table, unless it is as many as asked for."""
        given = f"{self.label}: the placement is {list(placement[:16])}"
        if list(placement) != sorted(set(placement)) or max(placement, default=0) >= shards:
            raise InvalidArgument(f"{given}, but must list shards from 0 to {shards - 1}, rising")
        if len(placement) == shards:
            raise InvalidArgument(f"{given}, but must be empty for a table on all shards")
        if self.shards != "auto":
            wanted = min(self.shards or shards, shards)
            if (len(placement) or shards) != wanted:
                raise InvalidArgument(
                    f"{given}, but shards={self.shards} asks for {wanted} of the {shards} shards"
                )

    def check_may_replace(self, other: "TableSpec") -> None:
        """Refuse to take the other's name, unless its open handles could go on with these rows."""
        if self._form != other._form:
            raise InvalidArgument(
                f"{self.label} has {self._form}, so it cannot replace {other.label}, which has "
                f"{other._form}; drop that first, and open its handles again"
            )

    @property
    def _form(self) -> str:
        if self.parameter_shape is None:
            return f"dim {self.dim} and dtype {self.dtype}"
        return f"shape {self.parameter_shape} and dtype {self.dtype}"

    def load_of_part(self, parts: int, part_bytes: int) -> int:
        """What one part of a table with a placement adds to its shard's load."""
        expected = min((self.most_rows or 0) * self.row_bytes // parts, _MOST_EXPECTED_BYTES)
        return _LOAD_A_PART + max(part_bytes, expected)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_type(self) -> None:
        if self.dtype not in TABLE_TYPES.values():
            raise InvalidArgument(
                f"dtype is {self.dtype}, but must be one of {', '.join(TABLE_TYPES)}"
            )
        if self.is_quantized and self.parameter_shape is not None:
            raise InvalidArgument("dtype is int8, but a parameter must have a float type")
        if self.is_quantized and self.rule is not None:
            raise InvalidArgument(
                f"dtype is int8, which is for frozen tables, but optimizer is {self.rule.name}; "
                "pass optimizer=None, or train in a float type and load with rows_only=True"
            )

    def _check_first_values(self) -> None:
        if not isinstance(self.init, Normal | Uniform | Constant):
            raise InvalidArgument(
                f"init is {self.init!r}, but must be Normal, Uniform or Constant from embank.init"
            )
        most = WIDEST_RANGE / 2 if self.is_quantized else float(ml_dtypes.finfo(self.dtype).max)
        if largest_magnitude(self.init) > most:
            raise InvalidArgument(f"init is {self.init}, whose values do not fit in {self.dtype}")
        if self.rule is None:
            return
        for name, _, first in self.rule.slots:
            if abs(first) > float(ml_dtypes.finfo(self.compute_type).max):
                raise InvalidArgument(
                    f"slot {name!r} starts at {first}, beyond {self.compute_type}"
                )

    def _check_rows(self) -> None:
        if self.unknown not in ("init", "zeros"):
            raise InvalidArgument(f'unknown is {self.unknown!r}, but must be "init" or "zeros"')
        for name, most in (
            ("rows", 2**62),
            ("max_rows", 2**62),
            ("admit_after", limits.MAX_ADMIT_AFTER),
        ):
            if (value := getattr(self, name)) is not None:
                self._set(name, as_count(name, value, 1, most))
        if self.expire_after is not None and as_finite("expire_after", self.expire_after) <= 0:
            raise InvalidArgument(f"expire_after is {self.expire_after}, but must be > 0")
        for name in ("admit_after", "max_rows", "expire_after", "unknown"):
            if self.rows is not None and getattr(self, name) not in (None, "init"):
                raise InvalidArgument(f"{name} is for tables without rows, but rows is {self.rows}")
        if (shape := self.parameter_shape) is None:
            return
        fits = len(shape) <= limits.MAX_ARRAY_DIMENSIONS and self.rows is not None
        if not fits or math.prod(shape) != (self.rows or 0) * self.dim:
            raise InvalidArgument(f"shape {shape} does not fill {self.rows} rows of {self.dim}")
        if self.rule and self.rule.program.reduces:
            raise InvalidArgument(
                f"{self.rule.name} uses a row reduction, but a parameter has no rows to reduce"
            )

    def _check_storage(self) -> None:
        storage = self.storage
        if not isinstance(storage, str) or storage not in get_args(StorageKind):
            raise InvalidArgument(
                f'storage is {storage!r:.40}, but must be "memory", "disk" or "host"'
            )
        if storage != "memory" and self.parameter_shape is not None:
            raise InvalidArgument(f"storage is {storage!r}, but a parameter is always in memory")

    def _check_shards(self) -> None:
        shards = self.shards
        if shards is None:
            return
        if self.parameter_shape is not None:
            raise InvalidArgument(f"shards is {shards!r}, but a parameter is on all shards")
        if isinstance(shards, str) and shards == "auto":
            return
        try:
            self._set("shards", as_integer("shards", shards, 1, limits.MAX_SHARDS))
        except InvalidArgument:
            raise InvalidArgument(
                f"shards is {shards!r}, but must be an integer from 1 to {limits.MAX_SHARDS}, "
                '"auto" or None'
            ) from None


def check_name(name: object) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise InvalidArgument(
            f"the name is {repr(name)[: limits.MAX_NAME + 8]}, "
            f"but must be 1 to {limits.MAX_NAME} letters, digits and _ . - /"
        )


def default_seed(name: str) -> int:
    check_name(name)
    return xxhash.xxh64_intdigest(name.encode())
