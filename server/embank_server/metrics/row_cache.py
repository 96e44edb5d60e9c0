"""The metrics of tables behind the row cache. A shard without such a table has none of them."""

from embank_server.metrics.family import TableFamily, table_label
from embank_server.state.state import State
from embank_server.tables.cached_storage import CachedStorage
from embank_server.tables.disk_rows import DiskRows
from embank_server.tables.table import Table

_COUNTERS = {
    "row_cache_hits": "Ids of lookups and pushes whose rows were in the row cache.",
    "row_cache_misses": "Ids of lookups and pushes whose rows were not.",
    "row_file_read_bytes": "Bytes read from row files, also by compaction.",
    "row_file_written_bytes": "Bytes appended to row files, also by compaction.",
    "row_file_compacted_bytes": "Bytes of live rows that compaction has written again.",
}
_GAUGES = {
    "row_cache_bytes": "Memory of the rows that are in the row cache.",
    "row_cache_limit_bytes": "The table's share of --row-cache.",
    "row_file_bytes": "Size of the row files that have live rows.",
    "row_file_live_bytes": "Bytes of the live rows in those.",
    "row_files_damaged": "Row files in which a row could not be read, or failed its checksum.",
}


def row_cache_metrics(state: State) -> list[TableFamily]:
    tables = {table_label(pair[0].spec.name): pair for pair in state.row_cache.tables}
    families = {
        key: TableFamily(f"embank_{key}", "gauge" if key in _GAUGES else "counter", description)
        for key, description in (_COUNTERS | _GAUGES).items()
    }
    for label, (table, cache) in tables.items():
        for key, value in _values(table, cache).items():
            families[key].add(label, value)
    return list(families.values()) if tables else []


def _values(table: Table, cache: CachedStorage) -> dict[str, int]:
    counts = table.counts
    values = {
        "row_cache_hits": counts.row_cache_hits,
        "row_cache_misses": counts.row_cache_misses,
        "row_cache_bytes": cache.cached_rows * cache.line_bytes,
        "row_cache_limit_bytes": cache.limit * cache.line_bytes,
    }
    if isinstance(rows := cache.backing, DiskRows):
        files = rows.files
        values |= {
            "row_file_read_bytes": rows.traffic.read_bytes,
            "row_file_written_bytes": rows.traffic.written_bytes,
            "row_file_compacted_bytes": rows.traffic.compacted_bytes,
            "row_file_bytes": sum(file.bytes for file in files),
            "row_file_live_bytes": sum(file.live_bytes for file in files),
            "row_files_damaged": sum(file.is_damaged for file in files),
        }
    return values
