"""The examples in the kernels' docstrings."""

import doctest
import importlib
import pkgutil

from embank_kernels import optim


def test_the_examples_in_docstrings_run():
    names = ["embank_kernels.rprop", "embank_kernels.expr.assignments"]
    names += ["embank_kernels.pooling", "embank_kernels.sparse.softmax"]
    names += [module.name for module in pkgutil.iter_modules(optim.__path__, f"{optim.__name__}.")]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted > 0 for result in results) >= 11
