"""A kernel's arguments, memory and control flow, written as ordinary Python.

A kernel's Python function does not compute: it runs once, and each operation in it appends LLVM IR,
as text, to the `Builder` that it is given.

    @kernel
    def scale(k: Builder, dtype: DType) -> None:
        array, count = k.array(dtype), k.integer()
        for index, lanes in k.blocks(count, 16):
            array[index] = array.load(index, lanes) * 2

    scale(FLOAT32)(array, len(array))

`for i in k.range(n)` and `with k.when(c)` run their bodies that one time, and leave a loop or a
branch in the kernel. Python's own `for` and `if` unroll and specialise. The order of the calls to
`array`, `integer` and `real` is the order of the kernel's arguments.

Invariant: the IR is in SSA form, so a `Value` never changes, and one made in a loop or a branch may
not be used after it. What must change or outlive its block goes in a `Variable`, a stack slot that
LLVM promotes to a register. Never `break` or `return` out of a `k.range`: the code that closes the
loop would not be written. `k.finish` returns from the kernel.

No index is checked. The caller of a kernel must have checked its arrays' lengths and ids.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from embank_kernels.dtypes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT16,
    UINT32,
    DType,
    compute_type,
    is_float,
)
from embank_kernels.jit import halves
from embank_kernels.jit.values import Code, Number, Value, select, type_name

CACHE_LINE = 64


def _memory_type(code: Code, dtype: DType) -> DType:
    """Floats that the processor cannot convert are loaded and stored as their bits."""
    as_bits = dtype == BFLOAT16 or (dtype == FLOAT16 and not code.converts_float16)
    return UINT16 if as_bits else dtype


def narrow(value: Value, dtype: DType) -> Value:
    """A value as it lies in memory as `dtype`. Floats round to nearest even."""
    if dtype not in (FLOAT16, BFLOAT16):
        return value.to(dtype)
    single = value.to(FLOAT32)
    if dtype == FLOAT16:
        return single.to(FLOAT16) if value.code.converts_float16 else halves.to_bits(single)
    bits = single.view(UINT32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return select(single.equals(single), rounded, 0x7FC0).to(UINT16)


def widen(stored: Value, dtype: DType) -> Value:
    """The reverse of `narrow`: floats come back in their compute type."""
    if dtype == BFLOAT16:
        return (stored.to(UINT32) << 16).view(FLOAT32)
    if dtype == FLOAT16 and not stored.code.converts_float16:
        return halves.from_bits(stored)
    return stored.to(compute_type(dtype)) if is_float(dtype) else stored


class Pointer:
    """Elements of one type in memory. `pointer + n` is the address `n` elements on."""

    def __init__(self, code: Code, name: str, dtype: DType) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self._memory_type = _memory_type(code, dtype)

    def __add__(self, index: Number) -> "Pointer":
        offset = index.to(INT64).name if isinstance(index, Value) else index
        address = f"getelementptr {type_name(self._memory_type)}, ptr {self.name}, i64 {offset}"
        return Pointer(self.code, self.code.assign(address), self.dtype)

    def __getitem__(self, index: Number) -> Value:
        """One element. Signed integers come as int64, so that they mix with indices."""
        value = self.load(index)
        return value.to(INT64) if self.dtype.kind == "i" else value

    def __setitem__(self, index: Number, value: Number) -> None:
        """Store one element, or a vector's lanes from `index` on, converted to this type."""
        stored = self._stored(value)
        self.code.lines.append(f"store {stored.typed}, ptr {(self + index).name}, align 1")

    def load(self, index: Number, lanes: int = 1, mask: Value | None = None) -> Value:
        """`lanes` elements from `index` on. Lanes outside `mask` are not read, and come as 0."""
        vector = type_name(self._memory_type, lanes)
        address = (self + index).name
        if mask is None:
            instruction = f"load {vector}, ptr {address}, align 1"
        else:
            function = f"{vector} @llvm.masked.load.{self._suffix(lanes)}"
            self.code.declarations[f"declare {function}(ptr, i32, <{lanes} x i1>, {vector})"] = None
            instruction = (
                f"call {function}(ptr {address}, i32 1, {mask.typed}, {vector} zeroinitializer)"
            )
        return widen(self.code.value(instruction, self._memory_type, lanes), self.dtype)

    def store(self, index: Number, value: Value, mask: Value) -> None:
        """As assignment, leaving the lanes outside `mask` unwritten."""
        stored = self._stored(value)
        lanes = value.lanes
        function = f"void @llvm.masked.store.{self._suffix(lanes)}"
        vector = type_name(self._memory_type, lanes)
        self.code.declarations[f"declare {function}({vector}, ptr, i32, <{lanes} x i1>)"] = None
        address = (self + index).name
        self.code.lines.append(
            f"call {function}({stored.typed}, ptr {address}, i32 1, {mask.typed})"
        )

    def prefetch(self, index: Number, count: int = 1, to_l1: bool = False) -> None:
        """Start to bring `count` elements into the cache. Any address is safe.

        The L2 cache can have more misses outstanding, which suits scattered rows. L1 suits a scan.
        """
        locality = 3 if to_l1 else 2
        self.code.declarations["declare void @llvm.prefetch.p0(ptr, i32, i32, i32)"] = None
        start = self + index
        for offset in range(0, count, CACHE_LINE // self.dtype.itemsize):
            address = (start + offset).name
            self.code.lines.append(
                f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 {locality}, i32 1)"
            )

    def add_atomically(self, index: Number, amount: Value) -> Value:
        """For a counter that other threads may add to at the same time. Gives its old value."""
        addition = f"atomicrmw add ptr {(self + index).name}, {amount.typed} monotonic"
        return self.code.value(addition, amount.dtype)

    @property
    def address(self) -> Value:
        return self.code.value(f"ptrtoint ptr {self.name} to i64", INT64)

    def view(self, dtype: DType) -> "Pointer":
        """The same memory as elements of another type."""
        return Pointer(self.code, self.name, dtype)

    def _stored(self, value: Number) -> Value:
        if not isinstance(value, Value):
            value = self.code.constant(value, FLOAT64 if is_float(self.dtype) else self.dtype)
        return narrow(value, self.dtype)

    def _suffix(self, lanes: int) -> str:
        kind = "f" if self._memory_type.kind == "f" else "i"
        return f"v{lanes}{kind}{8 * self.dtype.itemsize}.p0"


class Variable:
    """A value that loops and branches change. It lives in a register."""

    def __init__(self, name: str, first: Value) -> None:
        self._name = name
        self._like = first
        self.value = first

    @property
    def value(self) -> Value:
        like = self._like
        load = f"load {type_name(like.dtype, like.lanes)}, ptr {self._name}"
        return like.code.value(load, like.dtype, like.lanes)

    @value.setter
    def value(self, new: Number) -> None:
        like = self._like
        value = new if isinstance(new, Value) else like.code.constant(new, like.dtype)
        if value.dtype != like.dtype:
            raise TypeError(f"a variable of {like.dtype} cannot take {value.dtype}")
        like.code.lines.append(f"store {value.spread(like.lanes).typed}, ptr {self._name}")


class Builder(Code):
    """One kernel. Its arguments are those declared with `array`, `integer` and `real`, in order."""

    def __init__(self, converts_float16: bool) -> None:
        super().__init__(converts_float16)
        # For each argument its type, and the layout required of an array: "contiguous" or "any".
        self.arguments: list[tuple[DType, str | None]] = []
        self._entry: list[str] = []

    def array(self, dtype: DType, layout: str = "contiguous") -> Pointer:
        """A NumPy array, as a pointer to its first element."""
        return Pointer(self, self._argument(dtype, layout), dtype)

    def integer(self) -> Value:
        return Value(self, self._argument(INT64, None), INT64)

    def real(self) -> Value:
        return Value(self, self._argument(FLOAT64, None), FLOAT64)

    def variable(self, first: Number, dtype: DType = INT64, lanes: int = 1) -> Variable:
        """`dtype` and `lanes` are for a Python number; a `Value` brings its own."""
        value = first if isinstance(first, Value) else self.constant(first, dtype, lanes)
        return Variable(self._reserve(type_name(value.dtype, value.lanes)), value)

    def scratch(self, dtype: DType, count: int) -> Pointer:
        """Elements on the stack, so at most a megabyte."""
        return Pointer(self, self._reserve(f"[{count * dtype.itemsize} x i8]"), dtype)

    def integers(self, numbers: Sequence[int]) -> Pointer:
        """A constant table."""
        return Pointer(self, self._table("i32", [f"{number:d}" for number in numbers]), INT32)

    def functions(self, builders: Sequence["Builder"]) -> Pointer:
        """Compile these too, each by itself. Gives a table of their addresses, for `call`."""
        names = [f"@{self.fresh_name()}" for _ in builders]
        for name, builder in zip(names, builders, strict=True):
            self.declarations.update(builder.declarations)
            self.declarations[builder._definition(f"private i64 {name}", "noinline ")] = None
        return Pointer(self, self._table("ptr", names), INT64)

    def range(self, start: Number, stop: Number | None = None, step: int = 1) -> Iterator[Value]:
        """A loop upward, as Python's `range`."""
        first, end = (0, start) if stop is None else (start, stop)
        counter = self.variable(first)
        for _ in self.repeat_while(lambda: counter.value < end):
            index = counter.value
            yield index
            counter.value = index + step

    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test = self.fresh_name()
        body = self.fresh_name()
        end = self.fresh_name()
        self.lines += [f"br label %{test}", f"{test}:"]
        holds = condition()
        self.lines += [f"br {holds.typed}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.lines += [f"br label %{test}", f"{end}:"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body = self.fresh_name()
        end = self.fresh_name()
        self.lines += [f"br {condition.typed}, label %{body}, label %{end}", f"{body}:"]
        yield
        self.lines += [f"br label %{end}", f"{end}:"]

    def blocks(self, width: Value | int, lanes: int) -> Iterator[tuple[Number, int]]:
        """Cover `width` columns with vectors: yields each one's first column and its lanes."""
        whole = width - width % lanes
        if isinstance(whole, Value) or whole > lanes:
            for column in self.range(0, whole, lanes):
                yield column, lanes
        elif whole:
            yield 0, lanes
        if isinstance(width, Value):
            for column in self.range(whole, width):
                yield column, 1
        elif width % lanes:
            yield whole, width % lanes

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        """The memory at an address that was given as an integer."""
        return Pointer(self, self.assign(f"inttoptr {address.typed} to ptr"), dtype)

    def call(self, kernel: Value, *arguments: Pointer | Number) -> Value:
        """Run the kernel at an address, and give its result. Nothing checks the arguments."""
        words = self.scratch(INT64, len(arguments))
        for number, argument in enumerate(arguments):
            words[number] = argument.address if isinstance(argument, Pointer) else argument
        return self.value(f"call i64 {self.pointer(kernel, INT64).name}(ptr {words.name})", INT64)

    def copy(self, target: Pointer, source: Pointer, size: Value) -> None:
        """Copy `size` bytes, which do not overlap."""
        self.declarations["declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"] = None
        arguments = f"ptr {target.name}, ptr {source.name}, {size.typed}, i1 0"
        self.lines.append(f"call void @llvm.memcpy.p0.p0.i64({arguments})")

    def clear(self, target: Pointer, size: Value) -> None:
        """Set `size` bytes to zero."""
        self.declarations["declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"] = None
        arguments = f"ptr {target.name}, i8 0, {size.typed}, i1 0"
        self.lines.append(f"call void @llvm.memset.p0.i64({arguments})")

    def finish(self, result: Number = 0) -> None:
        """Return an integer from the kernel. Falling off its end returns 0."""
        self.lines.append(
            f"ret i64 {result.to(INT64).name if isinstance(result, Value) else result}"
        )
        self.lines.append(f"{self.fresh_name()}:")

    def module(self) -> str:
        """The LLVM IR of the function `kernel`, whose arguments come as words of 8 bytes."""
        return "\n".join([*self.declarations, self._definition("i64 @kernel")])

    def _definition(self, name: str, attributes: str = "") -> str:
        head = f'define {name}(ptr %words) {attributes}nounwind "min-legal-vector-width"="512" {{'
        return "\n".join([head, *self._entry, *self.lines, "ret i64 0", "}"])

    def _table(self, kind: str, items: Sequence[str]) -> str:
        name = f"@{self.fresh_name()}"
        listed = ", ".join(f"{kind} {item}" for item in items)
        self.declarations[f"{name} = private constant [{len(items)} x {kind}] [{listed}]"] = None
        return name

    def _argument(self, dtype: DType, layout: str | None) -> str:
        name = f"%a{len(self.arguments)}"
        kind = "ptr" if layout else type_name(dtype)
        self._entry.append(
            f"{name}.word = getelementptr i64, ptr %words, i64 {len(self.arguments)}"
        )
        self._entry.append(f"{name} = load {kind}, ptr {name}.word")
        self.arguments.append((dtype, layout))
        return name

    def _reserve(self, kind: str) -> str:
        name = f"%{self.fresh_name()}"
        self._entry.append(f"{name} = alloca {kind}, align {CACHE_LINE}")
        return name
