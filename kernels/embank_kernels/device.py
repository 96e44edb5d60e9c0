"""What a back end provides. Nothing above asks which one it runs on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

from embank_kernels.dtypes import Array, DType
from embank_kernels.nearest import Metric, Scorer
from embank_kernels.program.graph import Program
from embank_kernels.types import (
    BlockLayout,
    Blocks,
    Groups,
    RowFormat,
    SpanGroups,
    Spans,
    Survey,
    Term,
    Terms,
)


class Update(Protocol):
    """A rule compiled for one table's layout.

    A shard passes these to `Device.updates`, and runs many at once. Calling one by itself is the
    reference that tests compare that with, and what the kernels' benchmarks time.
    """

    def __call__(
        self,
        operands: Sequence[Array],
        scalars: Array,
        positions: Array,
        groups: Groups,
        term: Term,
    ) -> Any:
        """Sum each group's gradient and run the rule on row `positions[g]` of the operands.

        `operands` are the program's, less the gradient. `scalars` is a float64 array on the host.
        Neither `groups.ids`, `term.ids` nor `term.offsets` is read. A group with a negative
        position is left out. A row that would store a value that is not finite stays as it was;
        their number is returned, as something that `int()` takes once the device has finished.
        """


class Reader(Protocol):
    """The lookup of a list of tables, with one kernel for each kind of row among them at most."""

    def __call__(
        self, spans: Spans, kinds: Array, weights: Array | None, layout: BlockLayout
    ) -> Blocks:
        """Each span's block, as its `SpanKind` says. All arrays, in and out, are on the host.

        `spans.ids` are the addresses of the rows on the device. `weights` is as in `Terms`, and
        counts in sums alone. Each block has the bits that `gather`, `pool` or `pool_max` would
        give, and the gaps between blocks are zeros.
        """


class Updates(Protocol):
    """The updates of a list of distinct tables, with one kernel for each kind of rule at most."""

    def __call__(self, active: Array, positions: Array, groups: SpanGroups, terms: Terms) -> Array:
        """Run the `Update` of each `active` span. All arrays, in and out, are on the host.

        Operands and scalars are those that the tables' records have now. `positions` has one for
        each group, and is not read where a span is not active. Returns each span's skipped rows.
        """


class Device(Protocol):
    """Memory and kernels.

    Kernels trust their input: arrays are on this device and C-contiguous, `positions` and `offsets`
    are int64 and in range, and `offsets` has one more element than there are bags. Sums are taken
    in the compute type. Every method may be called from many threads.

    `rows` that are only read or copied may be int8, as `embank_kernels.quantizing` lays them out.
    Results then have the bits that float32 rows of the same values give, but for a GPU's `dot`.
    """

    name: str
    xp: ModuleType  # numpy or cupy

    def total_memory(self) -> int:
        """The bytes that this process may use on the device."""

    def call(self) -> AbstractContextManager[object]:
        """Bracket one request of a server. Its work on the device is complete when this ends."""

    def allocate(self, shape: tuple[int, ...], dtype: DType, most_rows: int = 0) -> Array:
        """Zeroed, long-lived storage. `most_rows` is a hint of how far `grow` may take it."""

    def grow(self, array: Array, rows: int) -> Array:
        """Storage from `allocate` with more rows, the new ones zeroed. `array` is given up.

        On a GPU it is a copy of exactly that size, which may also be smaller.
        """

    def upload(self, arrays: Sequence[Array | None]) -> list[Any]:
        """Host arrays on the device, in one copy. `None` stays `None`. May return its input."""

    def download(self, arrays: Sequence[Array | None]) -> list[Any]:
        """Device arrays on the host, in one copy. `None` stays `None`. May return its input."""

    def address_of(self, array: Array) -> int:
        """Where an array starts in the device's memory."""

    def write_pieces(self, targets: Array, sizes: Array, write: Callable[[Array], None]) -> None:
        """Set `sizes[i]` bytes at each address `targets[i]`. Both are int64, on the host.

        `write` is given addresses on the host in place of `targets`, and puts the bytes there.
        """

    def cast(self, array: Array, dtype: DType) -> Array:
        """Between the four float types, rounding to nearest even. May return its input."""

    def survey(self, ids: Array, offsets: Array) -> Survey:
        """The extremes of the ids and of the bag sizes. It takes any int64 values."""

    def gather(self, rows: Array, positions: Array) -> Array:
        """`rows[positions]`, for 1-D or 2-D `rows` of a table's type or int64."""

    def scatter(self, rows: Array, positions: Array, values: Array) -> None:
        """`rows[positions] = values`, for distinct positions and equal types."""

    def pool(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        weights: Array | None = None,
        mean: bool = False,
        spare: Array | None = None,
    ) -> Array:
        """Each bag's sum or mean, `(bags, dim)` in the compute type. An empty bag gives zeros.

        With `spare`, which is like `rows`, a negative position `p` stands for `spare[~p]`.
        """

    def check_and_pool(
        self,
        rows: Array,
        ids: Array,
        offsets: Array | None,
        bags: int,
        mode: str,
        weights: Array | None,
        padding: int | None,
    ) -> Array | None:
        """Pool at least one bag that nobody has checked, in the type of `rows`, and in one pass.

        Ids and offsets are any int64 values. `offsets` may lack the end of the last bag, or be
        `None` for 2-D ids. Returns `None` if one is wrong, or if the device has no such pass for
        this mode or for padding.
        """

    def pool_max(self, rows: Array, positions: Array, offsets: Array) -> tuple[Array, Array]:
        """Each bag's maximum in the compute type, and the earliest entry that has it, as int32.

        An empty bag gives zeros and `NO_ENTRY`.
        """

    def dot(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        queries: Array,
        spare: Array | None = None,
    ) -> Array:
        """For each entry, its row's product with its bag's query. `spare` is as in `pool`."""

    def scorer(self, format: RowFormat, metric: Metric) -> Scorer:
        """Compile the scoring of such rows against queries."""

    def softmax(
        self, values: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> tuple[Array, Array]:
        """The softmax of `(entries, width)` values within each group, each column by itself.

        Group `g` is the entries `order[offsets[g]:offsets[g + 1]]`, or that range itself without
        `order`; the groups hold every entry once. Returns an array like `values`, and each group's
        log-sum-exp, `(groups, width)` in the compute type, minus infinity for an empty group.
        """

    def softmax_backward(
        self, y: Array, dy: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> Array:
        """The gradient of `softmax`'s input. `dy` has the shape and type of `y`."""

    def group(self, ids: Array, offsets: Array) -> Groups:
        """Gather the entries by id. The ids may be any int64 values."""

    def sum_rows(self, groups: Groups, term: Term) -> Array:
        """Each group's summed gradient, `(groups, dim)`, exactly as an `Update` sums it."""

    def compile_update(self, program: Program, dtypes: Sequence[DType], dim: int) -> Update:
        """Compile a rule, for every form of `Term`. `dtypes` has one type for each operand.

        Operand `GRADIENT` of the program is the summed gradient, in the compute type. The others
        are `(rows, dim)` arrays, or `(rows,)` if they hold one value a row.
        """

    def reader(self, formats: Sequence[RowFormat]) -> Reader:
        """The lookup of batches whose spans have these formats."""

    def updates(self, updates: Sequence[Update], records: Array) -> Updates:
        """The update of batches with a span for each rule. `records` has the tables' addresses."""

    def run(self, program: Program, operands: Sequence[Array], scalars: Array) -> None:
        """Run a program over 2-D arrays with any strides, in place, as one kernel.

        Operands of kind `ELEMENT` are `(rows, columns)` and the others `(rows, 1)`. An operand that
        is stored to overlaps no other, nor itself. `scalars` is a float64 array on the host.
        """
