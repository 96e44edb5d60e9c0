"""The expression language: arithmetic that is traced to a graph and runs as one kernel.

Optimizers are written in it, and `lazy` and `evaluate` run it on your own arrays. Its functions
take expressions and numbers, and raise `InvalidArgument` for anything else.
"""

from embank_kernels.expr.assignments import evaluate, lazy
from embank_kernels.expr.symbols import (
    Expr,
    abs,
    clip,
    exp,
    log,
    maximum,
    minimum,
    row_max,
    row_mean,
    row_sum,
    sign,
    sqrt,
    where,
)

__all__ = [
    "Expr",
    "abs",
    "clip",
    "evaluate",
    "exp",
    "lazy",
    "log",
    "maximum",
    "minimum",
    "row_max",
    "row_mean",
    "row_sum",
    "sign",
    "sqrt",
    "where",
]
