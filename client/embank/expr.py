"""The expression language that optimizers are written in."""

from embank_kernels.expr import (
    Expr,
    abs,
    clip,
    evaluate,
    exp,
    lazy,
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
