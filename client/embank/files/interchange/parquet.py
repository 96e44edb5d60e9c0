"""Parquet, through pyarrow: a column of vectors, or a column for each value."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from embank.files.interchange import columns as layouts
from embank.files.interchange.columns import Column, Kind
from embank.files.interchange.extras import import_extra
from embank.files.interchange.keys import Keys, Meaning, are_whole, meaning_of
from embank.files.interchange.options import Options
from embank.files.interchange.source import Piece, Source, quoted, read_errors
from embank.files.interchange.text.numerals import parse_rows
from embank.files.interchange.text.records import vector_length, vector_text
from embank.files.interchange.writers import IDS, WEIGHT
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import FLOAT32, Array, DType
from embank_kernels.errors import InvalidArgument
from embank_protos.limits import MAX_DIM

File: TypeAlias = Any  # A `pyarrow.parquet.ParquetFile`. pyarrow is optional, so it is not named.

MAGIC = b"PAR1"
_SAMPLE_ROWS = 256
_BUFFER_BYTES = 1 << 16  # For each column. Without a buffer, a whole row group is read at once.


def read_parquet(path: Path, file: File, options: Options) -> Source:
    options.refuse("a Parquet file", "header", "trim", "encoding")
    with errors(path):
        return _Reader(path, file).source(options)


def write_parquet(
    file: IO[bytes], weight: Tensor, meaning: Meaning, pieces: Iterable[Piece]
) -> None:
    arrow = library("pyarrow")
    dim = weight.shape[1]
    fields = [arrow.field(WEIGHT, arrow.list_(arrow.from_numpy_dtype(weight.dtype), dim))]
    if meaning is Meaning.WORDS:
        fields.insert(0, arrow.field("word", arrow.string()))
    elif meaning is Meaning.INTEGERS:
        fields.insert(0, arrow.field(IDS, arrow.int64()))
    schema = arrow.schema(fields)
    with open_writer(file, schema) as writer:
        for keys, values in pieces:
            arrays = [arrow.FixedSizeListArray.from_arrays(arrow.array(values.reshape(-1)), dim)]
            if meaning is not Meaning.COUNTED:
                arrays.insert(0, arrow.array(keys, fields[0].type))
            writer.write_batch(arrow.record_batch(arrays, schema=schema))


def open_writer(file: IO[bytes], schema: Any) -> Any:
    return library("pyarrow.parquet").ParquetWriter(
        file, schema, use_dictionary=False, write_page_checksum=True
    )


def open_file(path: Path, files: contextlib.ExitStack) -> File:
    """Open the file and read its footer. `files` closes it."""
    with errors(path):
        return library("pyarrow.parquet").ParquetFile(
            files.enter_context(path.open("rb")),
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )


def library(module: str) -> Any:
    return import_extra(module, "parquet", "Parquet")


@contextlib.contextmanager
def errors(path: Path) -> Iterator[None]:
    with read_errors(path, "Parquet file"):
        arrow = library("pyarrow")
        try:
            yield
        except (arrow.ArrowException, OSError, OverflowError) as error:
            if getattr(error, "errno", None):  # The system's, and not a verdict on the content.
                raise
            raise ValueError(quoted(str(error))) from None


class _Reader:
    def __init__(self, path: Path, file: File) -> None:
        self._path = path
        self._arrow = library("pyarrow")
        self._file = file
        self._rows: int = self._file.metadata.num_rows
        schema = self._file.schema_arrow
        self._stored: list[str] = schema.names
        if len(set(self._stored)) < len(self._stored):
            raise InvalidArgument("some of its columns share a name")
        self._ranges = _ranges_of_pandas(schema, self._rows)
        self._names = [*self._stored, *self._ranges]
        empty = [self._decoded(self._arrow.nulls(0, field.type)) for field in schema]
        empty += [self._arrow.array([], self._arrow.int64()) for _ in self._ranges]
        self._sample = next(self._batches(range(len(self._names)), _SAMPLE_ROWS), empty)
        self._columns = list(map(self._column, self._names, self._sample))

    def source(self, options: Options) -> Source:
        values, keys, counter = layouts.choose_columns(self._columns, options)
        weight = Tensor(self._type_of(values), (self._rows, self._dim_of(values)))
        if counter is not None:
            self._check_count(counter)

        def pieces(step: int) -> Iterator[Piece]:
            start = 0
            with errors(self._path):
                for arrays in self._batches(values if keys is None else [*values, keys], step):
                    own_keys = None if keys is None else self._keys(keys, arrays.pop(), start)
                    yield Piece(own_keys, self._values(values, arrays, weight, start))
                    start += len(arrays[0])
                if start != self._rows:
                    raise ValueError(f"it has {start:,} rows, but its footer says {self._rows:,}")

        values_from = layouts.describe(self._columns, values)
        if keys is None or options.counts_rows:
            return Source(weight, pieces, Meaning.COUNTED, keys is not None, values_from)
        if self._columns[keys].kind in (Kind.VECTORS, Kind.OTHER):
            raise self._wrong_type(keys, "integers or strings")
        keys_from = layouts.describe(self._columns, [keys])
        strings = self._all_keys(keys) if self._columns[keys].kind is Kind.TEXT else None
        meaning = meaning_of(strings, options.text, keys_from)
        return Source(weight, pieces, meaning, meaning is Meaning.WORDS, values_from, keys_from)

    def _batches(self, places: Iterable[int], step: int) -> Iterator[list[Any]]:
        """Lists of Arrow arrays, one for each of these columns."""
        names = [self._names[place] for place in places]
        stored = list({name for name in names if name not in self._ranges})
        start = 0
        for batch in self._file.iter_batches(step, columns=stored or None, use_threads=False):
            arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name, index in self._ranges.items():
                arrays[name] = self._arrow.array(index[start : start + len(batch)], "int64")
            if len(batch):
                yield [self._decoded(arrays[name]) for name in names]
            start += len(batch)

    def _decoded(self, array: Any) -> Any:
        # A tensor of several dimensions stays as it is, since it is no vector.
        is_extension = isinstance(array.type, self._arrow.BaseExtensionType)
        if is_extension and len(getattr(array.type, "shape", ())) <= 1:
            array = array.storage
        return array.dictionary_decode() if self._arrow.types.is_dictionary(array.type) else array

    def _column(self, name: str, array: Any) -> Column:
        types = self._arrow.types
        if self._is_number(array.type):
            numbers = array.to_numpy(zero_copy_only=False)
            counts = np.array_equal(numbers, np.arange(len(numbers)))
            kind = Kind.WHOLE if are_whole(numbers) else Kind.FRACTIONS
            varies = 2 * len(np.unique(numbers)) > len(numbers)
            return Column(name, kind, varies, counts, types.is_floating(array.type))
        if types.is_decimal(array.type):  # As warehouses write integers.
            is_whole = all(number == int(number) for number in array.drop_null().to_pylist())
            return Column(name, Kind.WHOLE if is_whole else Kind.OTHER, is_whole)
        if _is_string(array.type) and _are_printed_vectors(array):
            return Column(name, Kind.VECTORS, True)
        if _is_string(array.type) or types.is_binary(array.type):
            return Column(name, Kind.TEXT, 2 * len(set(array.to_pylist())) > len(array))
        if _is_list(array.type):
            element = array.type.value_type
            could_be_ids = types.is_integer(element) or _is_string(element)
            if could_be_ids and set(array.value_lengths().to_pylist()) == {1}:
                return self._column(name, array.flatten())._replace(counts=False)
            if self._is_number(element):
                return Column(name, Kind.VECTORS, True)
        # Bytes, as of a UUID, are as likely to be the ids as words are.
        return Column(name, Kind.OTHER, "binary" in str(array.type).partition("<")[0])

    def _is_number(self, type: Any) -> bool:
        return bool(self._arrow.types.is_floating(type) or self._arrow.types.is_integer(type))

    def _type_of(self, places: list[int]) -> DType:
        """The widest of the columns' float types."""
        floats = []
        for place in places:
            type = self._sample[place].type
            has_vectors = self._columns[place].kind is Kind.VECTORS
            if has_vectors and _is_string(type):
                continue
            element = type.value_type if has_vectors else type
            if not self._is_number(element) or (element != type and not _is_float(element)):
                raise self._wrong_type(place, "floats")
            if _is_float(element):
                floats.append(np.dtype(f"f{element.bit_width // 8}"))
        return max(floats, key=lambda dtype: dtype.itemsize, default=FLOAT32)

    def _dim_of(self, places: list[int]) -> int:
        first = self._sample[places[0]]
        if self._columns[places[0]].kind is not Kind.VECTORS:
            return len(places)
        dim = getattr(first.type, "list_size", None)
        if _is_string(first.type):
            dim = len(vector_text(first.drop_null()[0].as_py()).split())
        elif dim is None:
            dim = next(iter(first.value_lengths().drop_null().to_pylist()), 0)
        if not 1 <= dim <= MAX_DIM:
            raise InvalidArgument(f"its first vector has {dim} values, but needs 1 to {MAX_DIM}")
        return int(dim)

    def _check_count(self, place: int) -> None:
        start = 0
        for (array,) in self._batches([place], 1 << 16):
            numbers = array.to_numpy(zero_copy_only=False)
            if not np.array_equal(numbers, np.arange(start, start + len(numbers))):
                raise layouts.broken_count(self._columns[place])
            start += len(numbers)

    def _all_keys(self, place: int) -> Iterator[Keys]:
        start = 0
        for (array,) in self._batches([place], 1 << 16):
            yield self._keys(place, array, start)
            start += len(array)

    def _keys(self, place: int, array: Any, start: int) -> Keys:
        self._check_present(place, array, start)
        if _is_list(array.type):
            check_lengths(array, 1, start, "ids")
            return self._keys(place, array.flatten(), start)
        if self._is_number(array.type):
            numbers: Array = array.to_numpy(zero_copy_only=False)
            return numbers
        words: list[str] = array.cast(self._arrow.large_string()).to_pylist()
        return words

    def _values(self, places: list[int], arrays: list[Any], weight: Tensor, start: int) -> Array:
        dim = weight.shape[1]
        for place, array in zip(places, arrays, strict=True):
            self._check_present(place, array, start)
        if self._columns[places[0]].kind is not Kind.VECTORS:
            columns = [array.to_numpy(zero_copy_only=False) for array in arrays]
            with np.errstate(over="ignore"):
                return np.stack(columns, axis=1, dtype=weight.dtype, casting="unsafe")
        if _is_string(arrays[0].type):
            return _parse_vectors(arrays[0].to_pylist(), weight, start)
        check_lengths(arrays[0], dim, start, "values")
        flat: Array = arrays[0].flatten().to_numpy(zero_copy_only=False)  # A null becomes NaN.
        return flat.reshape(-1, dim)

    def _check_present(self, place: int, array: Any, start: int) -> None:
        if array.null_count:
            row = start + array.is_null().to_pylist().index(True)
            column = layouts.describe(self._columns, [place])
            raise InvalidArgument(f"row {row} has nothing in {column}")

    def _wrong_type(self, place: int, right: str) -> InvalidArgument:
        column = layouts.describe(self._columns, [place])
        return InvalidArgument(
            f"{column} is of {quoted(str(self._sample[place].type))}, but must be of {right}"
        )


def _is_float(type: Any) -> bool:
    return bool(library("pyarrow").types.is_floating(type))


def _is_string(type: Any) -> bool:
    return "string" in str(type).partition("<")[0]


def _is_list(type: Any) -> bool:
    return "list" in str(type).partition("<")[0]


def check_lengths(lists: Any, length: int, start: int, items: str) -> None:
    lengths = lists.value_lengths().to_numpy(zero_copy_only=False)
    if (wrong := lengths != length).any():
        row = int(wrong.argmax())
        raise InvalidArgument(
            f"row {start + row} has {lengths[row]} {items}, but the first row has {length}"
        )


def _are_printed_vectors(strings: Any) -> bool:
    """As JSON writes them. Lists of integers are more likely to be tags or tokens."""
    cells = strings.drop_null()[:8].to_pylist()
    vectors = [cell for cell in cells if "." in cell and vector_length(cell, needs_brackets=True)]
    return 2 * len(vectors) > len(cells)


def _parse_vectors(cells: list[str], weight: Tensor, start: int) -> Array:
    dim = weight.shape[1]
    texts = list(map(vector_text, cells))
    if (values := parse_rows(texts, None, dim, weight.dtype)) is not None:
        return values
    row = next(n for n, t in enumerate(texts) if parse_rows([t], None, dim, weight.dtype) is None)
    raise InvalidArgument(
        f"row {start + row} has {quoted(cells[row])}, but must have {dim} finite numbers"
    )


def _ranges_of_pandas(schema: Any, rows: int) -> dict[str, range]:
    """pandas stores an evenly spaced index, such as 10, 20, 30, in the metadata and no column."""
    ranges = {}
    try:
        for index in (schema.pandas_metadata or {}).get("index_columns", []):
            if not isinstance(index, dict) or index["kind"] != "range":
                continue
            numbers = range(index["start"], index["stop"], index["step"])
            name = str(index["name"] or layouts.INDEX)
            if len(numbers) == rows:  # Else another tool changed the rows, and pandas ignores it.
                ranges["__index_level_0__" if name in schema.names else name] = numbers
    except (TypeError, LookupError, AttributeError, OverflowError) as error:
        raise ValueError(f"its metadata for pandas is malformed: {error!r}") from None
    return ranges
