"""What a back end provides, and how one is chosen. Nothing above asks which one it runs on."""

import functools
import importlib
import re
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_kernels.expr.graph import Program

# Values of `Term.winners` that name no single entry.
NO_ENTRY = -1
EVERY_ENTRY = -2


class Term(NamedTuple):
    """A table's gradient in bag form: entry `i` of bag `b` adds `values[b]` to the row `ids[i]`."""

    ids: Array  # int64 (entries,)
    offsets: Array  # int64 (bags + 1,)
    values: Array  # compute type (bags, dim)
    weights: Array | None = None  # compute type (entries,): multiplies what the entry adds
    winners: Array | None = None  # int32 (bags, dim): the only entry that gets this column


class Groups(NamedTuple):
    """Entries gathered by id. Within a group they keep their order; groups come in any order."""

    ids: Array  # int64 (groups,), distinct
    starts: Array  # int64 (groups + 1,): group `g` is `entries[starts[g]:starts[g + 1]]`
    entries: Array  # int64 (entries,)
    bags: Array  # int64 (entries,): the bag of each of `entries`


class Survey(NamedTuple):
    """What the checks need to know of a batch, found in one pass."""

    lowest: int  # of the ids; 0 if there are none
    highest: int  # -1 if there are none
    shortest: int  # of the bags; negative if offsets decrease, 0 if there are none
    longest: int
    first_offset: int
    last_offset: int


class Update(Protocol):
    """A rule compiled for one table's layout."""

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


class Device(Protocol):
    """Memory and kernels.

    Kernels trust their input: arrays are on this device and C-contiguous, `positions` and `offsets`
    are int64 and in range, and `offsets` has one more element than there are bags. Sums are taken
    in the compute type. Every method may be called from many threads.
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
        """Storage from `allocate` with more rows, the new ones zeroed. `array` is given up."""

    def upload(self, arrays: Sequence[Array | None]) -> list[Any]:
        """Host arrays on the device, in one copy. `None` stays `None`. May return its input."""

    def download(self, arrays: Sequence[Array | None]) -> list[Any]:
        """Device arrays on the host, in one copy. `None` stays `None`. May return its input."""

    def cast(self, array: Array, dtype: DType) -> Array:
        """Between the four float types, rounding to nearest even. May return its input."""

    def survey(self, ids: Array, offsets: Array) -> Survey:
        """Unlike the other kernels, this takes any int64 values."""

    def gather(self, rows: Array, positions: Array) -> Array:
        """`rows[positions]`, for 1-D or 2-D `rows` of a float type or int64."""

    def scatter(self, rows: Array, positions: Array, values: Array) -> None:
        """`rows[positions] = values`, for distinct positions and equal types."""

    def pool(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        weights: Array | None = None,
        mean: bool = False,
    ) -> Array:
        """Each bag's sum or mean, `(bags, dim)` in the compute type. An empty bag gives zeros."""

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

    def dot(self, rows: Array, positions: Array, offsets: Array, queries: Array) -> Array:
        """For each entry, its row's product with its bag's query: `(entries,)`."""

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
        """Takes any int64 ids."""

    def sum_rows(self, groups: Groups, term: Term) -> Array:
        """Each group's summed gradient, `(groups, dim)`, exactly as an `Update` sums it."""

    def compile_update(self, program: Program, dtypes: Sequence[DType], dim: int) -> Update:
        """Compile a rule, for every form of `Term`. `dtypes` has one type for each operand.

        Operand `GRADIENT` of the program is the summed gradient, in the compute type. The others
        are `(rows, dim)` arrays, or `(rows,)` if they hold one value a row.
        """

    def run(self, program: Program, operands: Sequence[Array], scalars: Array) -> None:
        """Run a program over 2-D arrays with any strides, in place, as one kernel.

        Operands of kind `ELEMENT` are `(rows, columns)` and the others `(rows, 1)`. An operand that
        is stored to overlaps no other, nor itself. `scalars` is a float64 array on the host.
        """


def open_device(name: str, threads: int = 1) -> Device:
    """The device called `cpu`, `cuda` or `cuda:N`. Large CPU calls are split over `threads`."""
    if name == "cpu":
        return _cpu(threads)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        return _cuda(int(match[1] or 0))
    raise InvalidArgument(f'device is {name!r}, but must be "cpu", "cuda" or "cuda:N"')


def device_of(*arrays: object) -> Device:
    """The one device that holds these arrays. Lists, numbers and `None` go with any device."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return _cpu(1)
    numbers, on_host = set(), False
    for array in arrays:
        if isinstance(array, cupy.ndarray):
            numbers.add(array.data.device_id)
        elif getattr(array, "ndim", None):
            on_host = True
    if not numbers:
        return _cpu(1)
    if on_host or len(numbers) > 1:
        names = ["cpu"] * on_host + [f"cuda:{number}" for number in sorted(numbers)]
        raise InvalidArgument(
            f"the arrays are on {' and '.join(names)}, but must all be on one device"
        )
    number, current = numbers.pop(), cupy.cuda.runtime.getDevice()
    if number != current:  # CuPy would put temporary arrays on the other GPU.
        raise InvalidArgument(
            f"the arrays are on cuda:{number}, but CuPy's current device is cuda:{current}; "
            f"make the call within `with cupy.cuda.Device({number})`"
        )
    return _cuda(number)


@functools.cache
def _cpu(threads: int) -> Device:
    from embank_kernels.cpu.device import CpuDevice

    return CpuDevice(threads)


@functools.cache
def _cuda(number: int) -> Device:
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        raise Unavailable(
            f"cuda:{number} needs CuPy, which cannot be imported ({error}); "
            "pip install 'embank[cuda]' for CUDA 13 or 'embank[cuda12]' for CUDA 12"
        ) from None
    from embank_kernels.cuda.device import CudaDevice

    return CudaDevice(number)
