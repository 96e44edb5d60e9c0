"""Numbers and vectors inside a kernel. An operator on one appends an LLVM instruction.

A `Value` holds no number. It is the name of an SSA register, or the text of a constant, with a
NumPy type and a count of lanes. `a + b` appends a line such as `%v3 = fadd <16 x float> %v1, %v2`
to their `Code`, and returns the `Value` for `%v3`. LLVM's integers have no sign, so the NumPy type
chooses between the signed and the unsigned instruction.

Invariant: no `Value` changes type implicitly, and no float instruction has a fast-math flag. Mixing
types raises `TypeError` while the kernel is built, and arithmetic rounds as it is written. That is
what lets an update equal PyTorch's bit for bit.
"""

import struct
from collections.abc import Callable, Sequence
from typing import TypeAlias, Union

import numpy as np

from embank_kernels.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType

Number: TypeAlias = Union["Value", float]

_FLOAT_NAMES = {FLOAT16: "half", FLOAT32: "float", FLOAT64: "double"}


def type_name(dtype: DType, lanes: int = 1) -> str:
    name = "i1" if dtype == BOOL else _FLOAT_NAMES.get(dtype, f"i{8 * dtype.itemsize}")
    return name if lanes == 1 else f"<{lanes} x {name}>"


class Code:
    """The instructions of one function, and the intrinsics that they call."""

    def __init__(self, converts_float16: bool) -> None:
        self.converts_float16 = converts_float16  # Whether the processor has instructions for it.
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names = 0

    def fresh_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def assign(self, instruction: str) -> str:
        name = f"%{self.fresh_name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> "Value":
        return Value(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> "Value":
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                rounded = float(dtype.type(number))
            text = "0x" + struct.pack(">d", rounded).hex()
        elif number != int(number):
            raise TypeError(f"{number} is not a value of {dtype}")
        else:
            text = str(int(number))
        return Value(self, text, dtype).spread(lanes)

    def vector(self, numbers: Sequence[int], dtype: DType) -> "Value":
        """A constant with these integers in its lanes."""
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        items = ", ".join(f"{type_name(dtype)} {number}" for number in numbers)
        return Value(self, f"<{items}>", dtype, len(numbers))


def _operator(
    real: str, signed: str, unsigned: str, swap: bool = False
) -> Callable[["Value", Number], "Value"]:
    def method(self: "Value", other: Number) -> "Value":
        a, b = alike(other, self) if swap else alike(self, other)
        instruction = {"f": real, "i": signed}.get(a.dtype.kind, unsigned)
        if not instruction:
            raise TypeError(f"this operator does not take {a.dtype}")
        dtype = BOOL if "cmp" in instruction else a.dtype
        return a.code.value(f"{instruction} {a.typed}, {b.name}", dtype, a.lanes)

    return method


class Value:
    """A number, or a vector of `lanes` numbers.

    Both sides of an operator have one type; a Python number takes the other side's, and a single
    number is spread over the other side's lanes. Integers wrap, and `//` and `%` truncate. Floats
    follow IEEE 754, with no reordering and no fused multiply-add unless asked for.
    """

    def __init__(self, code: Code, name: str, dtype: DType, lanes: int = 1) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes

    __add__ = __radd__ = _operator("fadd", "add", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub", "sub"), _operator("fsub", "sub", "sub", True)
    __truediv__, __rtruediv__ = _operator("fdiv", "", ""), _operator("fdiv", "", "", True)
    __floordiv__ = _operator("", "sdiv", "udiv")
    __mod__ = _operator("", "srem", "urem")
    __lshift__ = _operator("", "shl", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __and__ = _operator("", "and", "and")
    __or__ = _operator("", "or", "or")
    __xor__ = _operator("", "xor", "xor")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    __eq__ = _operator("fcmp oeq", "icmp eq", "icmp eq")  # type: ignore[assignment]
    __ne__ = _operator("fcmp une", "icmp ne", "icmp ne")  # type: ignore[assignment]

    def __neg__(self) -> "Value":
        if self.dtype.kind == "f":
            return self.code.value(f"fneg {self.typed}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> "Value":
        return self ^ (1 if self.dtype == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built: use when() or select()")

    @property
    def typed(self) -> str:
        return f"{type_name(self.dtype, self.lanes)} {self.name}"

    def equals(self, other: Number) -> "Value":
        """`==`, under a name that type checkers know to give a `Value`."""
        return _operator("fcmp oeq", "icmp eq", "icmp eq")(self, other)

    def to(self, dtype: DType) -> "Value":
        """Converted. A float becomes an integer by truncation, and must fit."""
        if dtype == self.dtype:
            return self
        wider = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind == "f":
            cast = ("fpext" if wider else "fptrunc") if dtype.kind == "f" else "fptosi"
        elif dtype.kind == "f":
            cast = "sitofp" if self.dtype.kind == "i" else "uitofp"
        elif wider:
            cast = "sext" if self.dtype.kind == "i" else "zext"
        else:
            cast = "trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast"
        return self._cast(cast, dtype)

    def view(self, dtype: DType) -> "Value":
        """The same bits as another type of the same size."""
        return self._cast("bitcast", dtype)

    def spread(self, lanes: int) -> "Value":
        """A single number in every lane."""
        if lanes == self.lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.lanes} lanes cannot be spread over {lanes}")
        vector = type_name(self.dtype, lanes)
        first = self.code.assign(f"insertelement {vector} poison, {self.typed}, i32 0")
        shuffle = (
            f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        )
        return self.code.value(shuffle, self.dtype, lanes)

    def take(self, lanes: Sequence[int], following: "Value | None" = None) -> "Value":
        """The given lanes, in that order. Those of `following`, a like vector, come after these."""
        if self.lanes == 1:
            return self.spread(len(lanes))
        if len(lanes) == 1:
            return self.code.value(f"extractelement {self.typed}, i32 {lanes[0]}", self.dtype)
        mask = self.code.vector(lanes, np.dtype(np.int32))
        second = self if following is None else following
        shuffle = f"shufflevector {self.typed}, {second.typed}, {mask.typed}"
        return self.code.value(shuffle, self.dtype, len(lanes))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """The lanes combined into one number, by halves."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        pairs = combine(self.take(range(half)), self.take(range(half, 2 * half))).reduce(combine)
        return combine(pairs, self.take([self.lanes - 1])) if self.lanes % 2 else pairs

    def any(self) -> "Value":
        """Whether any lane of a truth value holds."""
        if self.lanes == 1:
            return self
        bits = self.code.assign(f"bitcast {self.typed} to i{self.lanes}")
        return self.code.value(f"icmp ne i{self.lanes} {bits}, 0", BOOL)

    def _cast(self, cast: str, dtype: DType) -> "Value":
        instruction = f"{cast} {self.typed} to {type_name(dtype, self.lanes)}"
        return self.code.value(instruction, dtype, self.lanes)


def alike(*numbers: Number) -> list[Value]:
    """The numbers with one type and one number of lanes."""
    values = [number for number in numbers if isinstance(number, Value)]
    first = values[0]
    lanes = max(value.lanes for value in values)
    if any(value.dtype != first.dtype for value in values):
        raise TypeError(f"types differ: {', '.join(str(value.dtype) for value in values)}")
    return [
        number.spread(lanes)
        if isinstance(number, Value)
        else first.code.constant(number, first.dtype, lanes)
        for number in numbers
    ]


def select(condition: Value, a: Number, b: Number) -> Value:
    """`a` where the condition holds, else `b`. At least one of the two is a `Value`."""
    lanes = max(value.lanes for value in (condition, a, b) if isinstance(value, Value))
    x, y = (value.spread(lanes) for value in alike(a, b))
    return x.code.value(f"select {condition.typed}, {x.typed}, {y.typed}", x.dtype, lanes)


def intrinsic(name: str, *numbers: Number) -> Value:
    """Call `llvm.<name>`, whose arguments and result all have one type."""
    args = alike(*numbers)
    code = args[0].code
    dtype = args[0].dtype
    lanes = args[0].lanes
    result = type_name(dtype, lanes)
    suffix = f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    function = f"@llvm.{name}.{f'v{lanes}' if lanes > 1 else ''}{suffix}"
    code.declarations[f"declare {result} {function}({', '.join([result] * len(args))})"] = None
    call = f"call {result} {function}({', '.join(arg.typed for arg in args)})"
    return code.value(call, dtype, lanes)
