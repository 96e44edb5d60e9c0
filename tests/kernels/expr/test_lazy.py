"""`expr.lazy`, `assign` and `evaluate` against the same statements in NumPy."""

import math

import numpy as np
import pytest

from embank_kernels import InvalidArgument, expr
from embank_kernels.dtypes import FLOATS
from embank_kernels.expr import evaluate, lazy
from tests.harness.memory import warm_peak_bytes


def numbers(*shape, dtype=np.float32):
    """Small integers, on which arithmetic is exact."""
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def on(device, *arrays):
    return device.upload([array.copy() for array in arrays])


def assert_holds(device, arrays, expected):
    for got, want in zip(device.download(arrays), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (50,), (3, 1), (3, 21), (2, 3, 5), (0,), (0, 4)])
def test_a_later_assignment_sees_an_earlier_one(device, shape):
    a, b, c, d = (part.reshape(shape) for part in numbers(4, math.prod(shape)))
    arrays = on(device, a, b, c, d)
    A, B, C, D = map(lazy, arrays)
    evaluate(A.assign(B + C), D.assign(A * D), A.assign(A - D))
    assert_holds(device, arrays, [(b + c) - (b + c) * d, b, c, (b + c) * d])


def test_one_expression_in_two_assignments_is_read_anew_in_each(device):
    arrays = on(device, numbers(9), numbers(9))
    A, B = map(lazy, arrays)
    twice = A * 2
    evaluate(A.assign(twice), B.assign(twice))
    assert_holds(device, arrays, [numbers(9) * 2, numbers(9) * 4])


@pytest.mark.parametrize("dtype", FLOATS.values(), ids=FLOATS)
def test_a_later_assignment_sees_the_rounded_result(device, dtype):
    third = np.full(20, 1 / 3)
    arrays = on(device, np.zeros(20, dtype), third)
    A, B = map(lazy, arrays)
    evaluate(A.assign(B), B.assign(A))
    assert_holds(device, arrays, [third.astype(dtype), third.astype(dtype).astype(np.float64)])


@pytest.mark.parametrize("shape", [(), (1,), (19,), (1, 19), (4, 1), (2, 1, 19), (2, 1, 1)])
def test_operands_broadcast(device, shape):
    a, b = numbers(2, 4, 19), numbers(*shape)
    arrays = on(device, a, b)
    A, B = map(lazy, arrays)
    evaluate(A.assign(A * B + 2))
    assert_holds(device, arrays, [a * b + 2, b])


VIEWS = {
    "block": lambda x: x[0, 1:4, 2:21],
    "steps": lambda x: x[1, ::2, ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "column": lambda x: x[0, :, 3],
    "three axes that cannot merge": lambda x: x[::2, 1:5, 3:22],
}


@pytest.mark.parametrize("reduced", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_change_their_own_elements_only(device, name, reduced):
    view, whole = VIEWS[name], numbers(3, 6, 40)
    other = numbers(*view(whole).shape)
    arrays = on(device, whole, other)
    A, B = lazy(view(arrays[0])), lazy(arrays[1])
    evaluate(A.assign(B - (expr.row_sum(A) if reduced else A)), B.assign(A * 2))
    view(whole)[...] = other - (view(whole).sum(-1, keepdims=True) if reduced else view(whole))
    assert_holds(device, arrays, [whole, view(whole) * 2])


def test_a_column_takes_one_value_a_row(device):
    a = numbers(4, 19)
    arrays = on(device, a, np.zeros((4, 1), np.float32), np.zeros((4, 1), np.float32))
    A, largest, total = map(lazy, arrays)
    evaluate(
        largest.assign(expr.row_max(A)),
        A.assign(A - largest),
        total.assign(expr.row_sum(A) + expr.row_sum(largest)),
    )
    top = a.max(1, keepdims=True)
    assert_holds(device, arrays, [a - top, top, (a - top).sum(1, keepdims=True) + top])


def test_an_array_assigned_a_number_still_has_whole_rows(device):
    arrays = on(device, numbers(2, 19), numbers(2, 1))
    A, total = map(lazy, arrays)
    evaluate(A.assign(2), total.assign(expr.row_sum(A)))
    assert_holds(device, arrays[1:], [np.full((2, 1), 38, np.float32)])


def test_equal_views_are_one_array_and_interleaved_views_are_two(device):
    a = numbers(4, 8)
    (array,) = on(device, a)
    evaluate(
        lazy(array[:, ::2]).assign(lazy(array[:, ::2]) + 1),
        lazy(array[:, 1::2]).assign(lazy(array[:, ::2]) * 2),
    )
    a[:, ::2] += 1
    a[:, 1::2] = a[:, ::2] * 2
    assert_holds(device, [array], [a])


def test_arrays_that_are_only_read_may_overlap(device):
    a = numbers(30)
    out, array = on(device, numbers(29), a)
    evaluate(lazy(out).assign(lazy(array[1:]) - lazy(array[:-1])))
    assert_holds(device, [out], [np.diff(a)])


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x[1:], x[:-1]),
        lambda x: (x, x.T),
        lambda x: (x, x[0]),
        lambda x: (x, x[:, :1]),
        lambda x: (x, x[::-1]),
    ],
)
def test_a_target_that_overlaps_another_view_is_refused_and_nothing_changes(device, views):
    (array,) = on(device, numbers(5, 5))
    target, source = map(lazy, views(array))
    with pytest.raises(InvalidArgument, match="overlaps another array"):
        evaluate(target.assign(source + 1))
    assert_holds(device, [array], [numbers(5, 5)])


def test_arrays_are_read_at_evaluate_and_an_assignment_can_be_used_again():
    a, b = np.zeros(3), np.ones(3)
    step = lazy(a).assign(lazy(a) + lazy(b) * lazy([1, 2, 3]))
    assert not a.any()
    evaluate(step)
    b[:] = 10
    evaluate(step, step)
    np.testing.assert_array_equal(a, [21, 42, 63])


def test_many_assignments_are_one_program_whatever_their_numbers(device, monkeypatch):
    programs = []
    run = device.run

    def recorded(_, program, *args):
        programs.append(program)
        run(program, *args)

    monkeypatch.setattr(type(device), "run", recorded)
    arrays = on(device, numbers(9), numbers(9))
    A, B = map(lazy, arrays)
    for scale, shift in [(1, 1), (0, 3), (0.25, 0)]:
        evaluate(A.assign(B * scale + shift), B.assign(B + A))
    assert len(programs) == 3
    assert len(set(programs)) == 1
    assert_holds(device, arrays[1:], [(numbers(9) * 2 + 4) * 1.25])


def test_no_temporary_array_is_made():
    a, b = np.ones((2, 512, 1024))
    A, B = lazy(a), lazy(b[:, ::-1])
    assignments = A.assign(expr.sqrt(A * B + 3) / expr.row_mean(B)), B.assign(A + B)
    assert warm_peak_bytes(lambda: evaluate(*assignments)) < a.nbytes / 20


def test_a_chain_may_be_deeper_than_pythons_stack():
    a = np.ones(3)
    value = lazy(a)
    for _ in range(1501):
        value = -value
    evaluate(lazy(a).assign(value))
    np.testing.assert_array_equal(a, [-1, -1, -1])


def zeros(*shape):
    return lazy(np.zeros(shape))


def overlapping_rows():
    return lazy(np.lib.stride_tricks.as_strided(np.zeros(9), (3, 4), (8, 8)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: 1 if zeros(2) > 0 else 0, r"expr\.where"),
        (lambda: max(zeros(2), 0), r"expr\.where"),
        (lambda: math.sqrt(zeros(2)), r"expr\.sqrt"),
        (lambda: zeros(2) + np.zeros(2), r"wrap an array with expr\.lazy"),
        (lambda: np.zeros(2) + zeros(2), r"wrap an array with expr\.lazy"),
        (lambda: lazy(np.zeros(2, np.int32)), "array of int32"),
        (lambda: lazy("text"), "takes one of float32"),
        (lambda: evaluate(zeros(2) + 1), "takes assignments"),
        (lambda: evaluate(zeros(2).assign(zeros(3))), r"shapes \(2,\), \(3,\)"),
        (lambda: evaluate(zeros(3).assign(zeros(2, 3))), r"target has shape \(3,\)"),
        (lambda: evaluate(zeros(3).assign(expr.row_sum(zeros(3, 3)))), r"or \(3, 1\)"),
        (lambda: evaluate(zeros(2, 1).assign(zeros(2, 3))), "reduce it with row_sum"),
        (lambda: evaluate(lazy([1.0]).assign(0)), "read-only"),
        (lambda: evaluate(lazy(np.broadcast_to(0.0, 3)).assign(0)), "read-only"),
        (lambda: evaluate(overlapping_rows().assign(0)), "may share memory"),
        (lambda: evaluate(lazy(np.zeros(3, "f4,u1")["f0"]).assign(0)), "whole elements"),
    ],
)
def test_misuse_is_refused_with_the_way_out(call, message):
    with pytest.raises(InvalidArgument, match=message):
        call()
