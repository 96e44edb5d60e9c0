"""A kernel as a built-in Python function.

A call through ctypes, with its arrays checked in Python, takes longer than most kernels run on a
small batch. So one piece of machine code, `SOURCE`, serves all kernels as a CPython C function. Its
`self` is a tuple that starts with a description: the kernel's address, and each argument's kind and
dtype. On each call it:

1. checks the number of arguments, and each array's dtype and contiguity, or raises `TypeError`;
2. writes each argument as a word of 8 bytes: an integer, a double or an array's data pointer;
3. calls the kernel with those words, and returns its integer. It releases the GIL for that, unless
   the lengths of the arrays add up to less than the description's `brief_below`.

It reads NumPy's array struct directly. Where `knows_array_layout` finds that laid out otherwise,
`ctypes_entry` takes its place.

Invariant: the description holds raw addresses, so whatever they point to must live as long as the
function. The rest of the tuple holds the engines and the dtypes for that reason.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from embank_kernels.dtypes import FLOAT64, DType

# A compiled function. It checks each array's type and layout, but not its length.
Kernel: TypeAlias = Callable[..., int]

_INTEGER, _REAL, _ANY_ARRAY, _C_ARRAY = range(4)
_ARRAY_KINDS = {"any": _ANY_ARRAY, "contiguous": _C_ARRAY}
_FASTCALL = 0x80  # METH_FASTCALL
_WRONG_COUNT = "a kernel takes %zd arguments, not %zd"
_WRONG_ARRAY = "argument %zd of a kernel must be a C array of %S"

# `Array` is `_ArrayFields`, and bit 0 of its flags is C_CONTIGUOUS. `Description` is what
# `function` makes.
SOURCE = f"""
%Array = type {{[{object.__basicsize__} x i8], ptr, i32, ptr, ptr, ptr, ptr, i32}}
%Description = type {{ptr, ptr, ptr, i64, i64, [0 x {{i64, ptr}}]}}

@zero = private constant i64 0
@wrong_count = private constant [{len(_WRONG_COUNT) + 1} x i8] c"{_WRONG_COUNT}\\00"
@wrong_array = private constant [{len(_WRONG_ARRAY) + 1} x i8] c"{_WRONG_ARRAY}\\00"

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i32 @PyObject_IsInstance(ptr, ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyErr_Occurred()
declare ptr @PyErr_Format(ptr, ptr, ...)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

define ptr @entry(ptr %self, ptr %arguments, i64 %given) nounwind {{
start:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %description = call ptr @PyBytes_AsString(ptr %bytes)
  %head = load {{ptr, ptr, ptr, i64, i64}}, ptr %description, align 1
  %kernel = extractvalue {{ptr, ptr, ptr, i64, i64}} %head, 0
  %ndarray = extractvalue {{ptr, ptr, ptr, i64, i64}} %head, 1
  %error = extractvalue {{ptr, ptr, ptr, i64, i64}} %head, 2
  %count = extractvalue {{ptr, ptr, ptr, i64, i64}} %head, 3
  %brief_below = extractvalue {{ptr, ptr, ptr, i64, i64}} %head, 4
  %words = alloca i64, i64 %count
  %counted = icmp eq i64 %given, %count
  br i1 %counted, label %loop, label %refuse_count

loop:
  %n = phi i64 [0, %start], [%next, %converted], [%next, %accept]
  %lengths = phi i64 [0, %start], [%lengths, %converted], [%longer, %accept]
  %next = add i64 %n, 1
  %done = icmp eq i64 %n, %count
  br i1 %done, label %run, label %convert

convert:
  %place = getelementptr ptr, ptr %arguments, i64 %n
  %argument = load ptr, ptr %place
  %word = getelementptr i64, ptr %words, i64 %n
  %pair_at = getelementptr %Description, ptr %description, i64 0, i32 5, i64 %n
  %pair = load {{i64, ptr}}, ptr %pair_at, align 1
  %kind = extractvalue {{i64, ptr}} %pair, 0
  %wanted = extractvalue {{i64, ptr}} %pair, 1
  switch i64 %kind, label %array [i64 {_INTEGER}, label %integer i64 {_REAL}, label %real]

integer:
  %whole = call i64 @PyLong_AsUnsignedLongLongMask(ptr %argument)
  store i64 %whole, ptr %word
  br label %converted

real:
  %number = call double @PyFloat_AsDouble(ptr %argument)
  store double %number, ptr %word
  br label %converted

converted:
  %raised = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %raised, null
  br i1 %fine, label %loop, label %fail

array:
  %instance = call i32 @PyObject_IsInstance(ptr %argument, ptr %ndarray)
  %is_array = icmp eq i32 %instance, 1
  br i1 %is_array, label %inspect, label %refuse_array

inspect:
  %dtype_at = getelementptr %Array, ptr %argument, i64 0, i32 6
  %dtype = load ptr, ptr %dtype_at
  %equal = call i32 @PyObject_RichCompareBool(ptr %dtype, ptr %wanted, i32 2)
  %typed = icmp eq i32 %equal, 1
  %flags_at = getelementptr %Array, ptr %argument, i64 0, i32 7
  %flags = load i32, ptr %flags_at
  %contiguous = trunc i32 %flags to i1
  %any_layout = icmp eq i64 %kind, {_ANY_ARRAY}
  %laid_out = or i1 %contiguous, %any_layout
  %suits = and i1 %typed, %laid_out
  br i1 %suits, label %accept, label %refuse_array

accept:
  %data_at = getelementptr %Array, ptr %argument, i64 0, i32 1
  %data = load ptr, ptr %data_at
  store ptr %data, ptr %word
  %dimensions_at = getelementptr %Array, ptr %argument, i64 0, i32 2
  %dimensions = load i32, ptr %dimensions_at
  %has_length = icmp ne i32 %dimensions, 0
  %shape_at = getelementptr %Array, ptr %argument, i64 0, i32 3
  %shape = load ptr, ptr %shape_at
  %length_at = select i1 %has_length, ptr %shape, ptr @zero
  %length = load i64, ptr %length_at
  %longer = add i64 %lengths, %length
  br label %loop

run:
  %brief = icmp slt i64 %lengths, %brief_below
  br i1 %brief, label %hold, label %release

hold:
  %quick = call i64 %kernel(ptr %words)
  %quick_boxed = call ptr @PyLong_FromLongLong(i64 %quick)
  ret ptr %quick_boxed

release:
  %thread = call ptr @PyEval_SaveThread()
  %result = call i64 %kernel(ptr %words)
  call void @PyEval_RestoreThread(ptr %thread)
  %boxed = call ptr @PyLong_FromLongLong(i64 %result)
  ret ptr %boxed

refuse_count:
  call ptr (ptr, ptr, ...) @PyErr_Format(ptr %error, ptr @wrong_count, i64 %count, i64 %given)
  br label %fail

refuse_array:
  call ptr (ptr, ptr, ...) @PyErr_Format(ptr %error, ptr @wrong_array, i64 %n, ptr %wanted)
  br label %fail

fail:
  ret ptr null
}}
"""


class _ArrayFields(ctypes.Structure):
    """The start of NumPy's PyArrayObject_fields, as `SOURCE` takes it to be."""

    _fields_ = (
        ("head", ctypes.c_char * object.__basicsize__),
        ("data", ctypes.c_void_p),
        ("dimensions", ctypes.c_int),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


@functools.cache
def knows_array_layout() -> bool:
    """Whether each field that `SOURCE` reads holds, in a few arrays, what NumPy says of them."""
    if np.ndarray.__basicsize__ < ctypes.sizeof(_ArrayFields):
        return False
    whole = np.zeros((3, 5, 7))
    samples = (whole, whole.T, whole[1, 1:, ::2], np.zeros(11, np.int32))
    pairs = [(array, _ArrayFields.from_address(id(array))) for array in samples]
    # No pointer is followed until the fields on both sides of it are known to be right.
    return all(
        (fields.data, fields.dimensions, fields.dtype, fields.flags & 1)
        == (array.ctypes.data, array.ndim, id(array.dtype), array.flags.c_contiguous)
        for array, fields in pairs
    ) and all(fields.shape and fields.shape[0] == len(array) for array, fields in pairs)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def _definition(address: int) -> _MethodDefinition:
    definition = _MethodDefinition(b"kernel", address, _FASTCALL, None)
    # Leaked on purpose: a function reads its definition as it is freed, even at interpreter exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return definition


def symbols() -> dict[str, int | None]:
    """The addresses of the interpreter's functions that `SOURCE` calls."""
    names = re.findall(r"declare \w+ @(\w+)", SOURCE)
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in names}


def function(
    entry: Any, kernel: Any, arguments: Sequence[tuple[DType, str | None]], brief_below: int
) -> Kernel:
    """Wrap a kernel, given the engines that hold `SOURCE` and it, and its `Builder.arguments`."""
    words = [kernel.get_function_address("kernel"), id(np.ndarray), id(TypeError), len(arguments)]
    words.append(brief_below)
    for dtype, layout in arguments:
        if layout:
            kind = _ARRAY_KINDS[layout]
        elif dtype == FLOAT64:
            kind = _REAL
        else:
            kind = _INTEGER
        words += (kind, id(dtype))
    # After the description comes all that the function refers to by address, to keep it alive.
    own = (np.array(words, np.uint64).tobytes(), entry, kernel, tuple(arguments))
    compiled: Kernel = _new_function(_definition(entry.get_function_address("entry")), own, None)
    return compiled


def entry_point(kernel: Kernel) -> int:
    """The address at which `Builder.call` runs a kernel. It holds while `kernel` is kept alive."""
    description = kernel.__self__[0]  # type: ignore[attr-defined]
    return int(np.frombuffer(description, np.uint64, 1)[0])
