"""A program run one operation at a time with NumPy: the baseline that fused kernels must match."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from embank_kernels.dtypes import FLOAT32, FLOAT64, Array, DType
from embank_kernels.program.graph import REDUCTIONS, Op, Program, Type

_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.SIGN: lambda x: np.subtract(x > 0, x < 0, dtype=x.dtype),
    Op.SQRT: np.sqrt,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.POWER: np.power,
    Op.MINIMUM: np.minimum,
    Op.MAXIMUM: np.maximum,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT: np.logical_not,
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.WHERE: np.where,
    Op.ROW_SUM: np.sum,
    Op.ROW_MEAN: np.mean,
    Op.ROW_MAX: np.max,
}


def real_type(dtypes: Sequence[DType]) -> DType:
    """The type that a program over operands of these types computes in."""
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


@functools.lru_cache(maxsize=64)
def _spent(program: Program) -> list[list[int]]:
    """For each node, the nodes whose last use it is, so that their arrays can be freed there."""
    last_use = {arg: number for number, node in enumerate(program.nodes) for arg in node.args}
    spent: list[list[int]] = [[] for _ in program.nodes]
    for arg in last_use.keys() - {node for _, node in program.stores}:
        spent[last_use[arg]].append(arg)
    return spent


def interpret(program: Program, operands: Sequence[Array], scalars: Array) -> None:
    """As `Device.run`, on NumPy arrays."""
    real = real_type([operand.dtype for operand in operands])
    types = {Type.REAL: real, Type.WIDE: FLOAT64}
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    values: list[Any] = []
    value: Any
    with np.errstate(all="ignore"):
        for node, trait, spent in zip(program.nodes, program.traits, _spent(program), strict=True):
            dtype = types[trait.works_in]
            args = [values[arg] for arg in node.args]
            args = [arg if arg.dtype == bool else arg.astype(dtype, copy=False) for arg in args]
            if node.op is Op.OPERAND:
                value = operands[int(node.value)].astype(dtype, copy=False)
            elif node.op is Op.SCALAR:
                value = scalars[int(node.value)]
            elif node.op is Op.CONSTANT:
                value = np.float64(node.value)
            elif node.op is Op.STORED:
                value = args[0].astype(operands[int(node.value)].dtype).astype(dtype, copy=False)
            elif node.op in REDUCTIONS:
                value = _FUNCTIONS[node.op](np.broadcast_to(args[0], shape), axis=1, keepdims=True)
            else:
                value = _FUNCTIONS[node.op](*args)
            values.append(value)
            for number in spent:
                values[number] = None
        # A loaded value may be the operand itself, which an earlier store would change.
        results = [
            values[node].copy() if program.nodes[node].op is Op.OPERAND else values[node]
            for _, node in program.stores
        ]
        for (operand, _), result in zip(program.stores, results, strict=True):
            operands[operand][...] = result
