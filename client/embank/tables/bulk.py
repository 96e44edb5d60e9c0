"""Rows read, written, deleted and scanned in pieces, so that no size is too large for a call."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from embank.changes.delivery import Unsent
from embank.rpc.call import LOOKUP
from embank.session import Session
from embank.sharding.following import following_loads
from embank.sharding.scatter_gather import (
    Connected,
    ShardQuery,
    ShardResult,
    ask,
    checked_results,
    entry_values,
    merge_entries,
)
from embank.sharding.split import Split
from embank.sharding.table_ref import TableRef
from embank_kernels.cpu.group import distinct
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.errors import InvalidArgument, NotFound
from embank_kernels.quantizing import as_read
from embank_protos.codecs.chunks import Chunk, decode_chunk, encode_chunk
from embank_protos.spec import TableSpec
from embank_protos.v1 import arrays_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter

P = ParamSpec("P")
T = TypeVar("T")
_Change = tuple[pb.ChangeRequest, PayloadWriter]
# The bounds of a piece. A shard has memory for one even when its tables are at their limit.
_PIECE_BYTES = 16 << 20
_PIECE_ROWS = 1 << 18
_DELETED_AT_ONCE = 1 << 14  # A shard can log a delete of so many ids even on a full disk.
# Older shards have no other way to say that they lack a kind of change or of query.
_UNKNOWN_KINDS = ("no change that this shard knows", "which this shard does not know")


class Page(NamedTuple):
    shard: int
    result: pb.Result
    payload: PayloadReader


@contextlib.contextmanager
def explaining_old_shards(call: str) -> Iterator[None]:
    """Reword an older shard's refusal of `call`, so that it says to upgrade."""
    try:
        yield
    except InvalidArgument as error:
        if not any(text in str(error) for text in _UNKNOWN_KINDS):
            raise
        raise InvalidArgument(f"{error}; it is too old for {call}, so upgrade the shards") from None


def _on_one_table(
    call: Callable[Concatenate[Session, TableRef, P], T],
) -> Callable[Concatenate[Session, TableRef, P], T]:
    """Start an idempotent call again if a rename replaces the table between its pieces."""

    @functools.wraps(call)
    def whole(session: Session, table: TableRef, /, *arguments: P.args, **options: P.kwargs) -> T:
        while True:
            table_id = table.id
            try:
                result = call(session, table, *arguments, **options)
            except (NotFound, InvalidArgument):
                if not table.was_replaced(table_id):
                    raise
            else:
                if not table.was_replaced(table_id):
                    return result

    return whole


def rows_in_a_piece(session: Connected, table: TableRef) -> int:
    size = min(_PIECE_BYTES, session.cluster.max_call_bytes // 2)
    return max(1, min(_PIECE_ROWS, size // (table.spec.row_bytes + INT64.itemsize)))


@_on_one_table
def read_values(session: Session, table: TableRef, ids: Array) -> Array:
    spec = table.spec
    values = np.empty((len(ids), spec.dim), spec.read_type)
    for piece, answers in _ask_in_pieces(session, table, pb.QUERY_KIND_ROWS, ids):
        shape = (len(values[piece]), spec.stored_width)
        values[piece] = as_read(entry_values(answers, shape, spec.dtype))
    return values


@_on_one_table
def read_state(session: Session, table: TableRef, ids: Array) -> dict[str, Array]:
    state = {
        name: np.empty((len(ids), *column.shape), column.dtype)
        for name, column in table.spec.slots.items()
    }
    for piece, answers in _ask_in_pieces(session, table, pb.QUERY_KIND_STATE, ids):
        for name, slot in state.items():
            shape = slot[piece].shape
            own = [
                (answer.part, answer.by_entry(answer.result.rows.slots[name], shape, slot.dtype))
                for answer in answers
            ]
            slot[piece] = merge_entries(own, shape, slot.dtype)
    return state


@_on_one_table
def contains(session: Session, table: TableRef, ids: Array) -> Array:
    found = np.empty(len(ids), bool)
    for piece, answers in _ask_in_pieces(session, table, pb.QUERY_KIND_CONTAINS, ids):
        found[piece] = entry_values(answers, found[piece].shape, UINT8)
    return found


@_on_one_table
def write(session: Session, table: TableRef, chunk: Chunk) -> None:
    """Write a checked chunk, in pieces. Each piece is atomic on each shard."""

    def send(piece: Chunk) -> None:
        def encode(table_id: int, entries: Array | slice) -> _Change:
            request, payload = pb.ChangeRequest(write=pb.Write(table=table_id)), PayloadWriter()
            encode_chunk(request.write.rows, payload, piece.take(entries))
            return request, payload

        _change_rows(session, table, piece.ids, encode)

    step = rows_in_a_piece(session, table)
    for start in range(0, len(chunk.ids), step):
        piece = chunk.take(slice(start, start + step))
        following_loads([table], lambda: send(piece))  # noqa: B023


@_on_one_table
def delete(session: Session, table: TableRef, ids: Array) -> int:
    """Delete checked ids, in pieces that are atomic on each shard. Returns how many had rows."""

    first_id = table.id

    def send(piece: Array) -> int:
        def encode(table_id: int, entries: Array | slice) -> _Change:
            table.check_not_replaced(first_id)  # Or the next attempt would not count these rows.
            request, payload = pb.ChangeRequest(delete=pb.Delete(table=table_id)), PayloadWriter()
            payload.add(request.delete.ids, piece[entries])
            return request, payload

        with explaining_old_shards("delete"):
            return sum(response.deleted for response in _change_rows(session, table, piece, encode))

    table.check_alive()
    ids = distinct(ids)[0]  # In a table with `rows`, two pieces would both count an id.
    step = min(rows_in_a_piece(session, table), _DELETED_AT_ONCE)
    return sum(
        following_loads([table], functools.partial(send, ids[start : start + step]))
        for start in range(0, len(ids), step)
    )


def _change_rows(
    session: Session, table: TableRef, ids: Array, encode: Callable[[int, Array | slice], _Change]
) -> list[pb.ChangeResponse]:
    """Send each shard its entries. After a move, send on only those that were not applied."""
    responses: list[pb.ChangeResponse] = []
    unsent: Array | slice = slice(None)
    while True:
        table_id = table.id  # Read before its shards, so that a load in between gives NotFound.
        parts = {
            part.shard: unsent if part.entries is None else _among(unsent, part.entries)
            for part in Split(table, ids[unsent]).parts()
        }
        try:
            answers = session.change({shard: encode(table_id, own) for shard, own in parts.items()})
            return [*responses, *answers.values()]
        except Unsent as moved:
            responses += moved.responses.values()
            every = np.arange(len(ids))
            unsent = np.concatenate([every[parts[s]] for s in parts if s not in moved.responses])


def _among(chosen: Array | slice, entries: Array) -> Array:
    """Pick `entries` out of `chosen`, which is a slice only if it selects all."""
    return entries if isinstance(chosen, slice) else chosen[entries]


def scan(session: Connected, table: TableRef, most_rows: int, with_state: bool) -> Iterator[Chunk]:
    """Every stored row, shard by shard, in read-only chunks that are never empty.

    `with_state` adds the slots, and gives the values that restore a row: its master copy if there
    is one, and the stored bytes of int8.
    """
    query = pb.Query(kind=pb.QUERY_KIND_SCAN, with_state=with_state)
    for _, result, payload in pages(session, table, query, most_rows):
        chunk = scanned_chunk(result.rows, payload, table.spec, with_state)
        if len(chunk.ids):
            yield chunk


def scanned_chunk(
    rows: arrays_pb2.Rows, payload: PayloadReader, spec: TableSpec, with_state: bool
) -> Chunk:
    """Decode a page of a scan, and check that it has the values and slots that were asked for."""
    chunk = decode_chunk(rows, payload, spec)
    dtype = spec.exact_type if with_state else spec.dtype
    slots = len(spec.slots) if with_state else 0
    if chunk.values is None or chunk.values.dtype != dtype or len(chunk.slots) != slots:
        raise InvalidArgument(f"a scan's answer must have values of {dtype}, and {slots} slots")
    return chunk if with_state else chunk._replace(values=as_read(chunk.values))


def ask_each(session: Connected, queries: Mapping[int, pb.Query]) -> list[Page]:
    """Put one query without arrays to each of these shards, all at once."""
    requests = {
        shard: (pb.LookupRequest(queries=[query]), PayloadWriter())
        for shard, query in queries.items()
    }
    replies = session.cluster.call(LOOKUP, requests)
    return [
        Page(shard, checked_results(shard, replies[shard], 1)[0], replies[shard].payload)
        for shard in queries
    ]


def pages(
    session: Connected, table: TableRef, query: pb.Query, most_rows: int, shards: Sequence[int] = ()
) -> Iterator[Page]:
    """The answers to a query that takes `start` and `count`, to the end of each shard in turn.

    It asks `shards`, or else all that hold the table.
    """
    count = min(most_rows, rows_in_a_piece(session, table))

    def fetch(table_id: int, shard: int, start: int) -> Page:
        table.check_not_moved(table_id)
        whole = pb.Query(table=table_id, start=start, count=count)
        whole.MergeFrom(query)
        return ask_each(session, {shard: whole})[0]

    def begin() -> tuple[int, Sequence[int], Page]:
        table_id = table.id
        holders = shards or table.shards
        return table_id, holders, fetch(table_id, holders[0], 0)

    # Only the first call may follow a load: one scan never mixes two tables.
    table_id, holders, page = following_loads([table], begin)
    for shard in holders:
        if shard != holders[0]:
            page = fetch(table_id, shard, 0)
        yield page
        while page.result.next:  # A shard answers 0 at its end.
            page = fetch(table_id, shard, page.result.next)
            yield page


def _ask_in_pieces(
    session: Session, table: TableRef, kind: pb.QueryKind, ids: Array
) -> Iterator[tuple[slice, list[ShardResult]]]:
    table.check_alive()
    step = rows_in_a_piece(session, table)
    for start in range(0, len(ids), step):
        piece = slice(start, start + step)
        yield piece, ask(session, [ShardQuery(Split(table, ids[piece]), kind)])[0]
