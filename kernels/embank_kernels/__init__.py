"""embank's kernels, on NumPy or CuPy arrays and without a server."""

from embank_kernels import expr
from embank_kernels.errors import Error, InvalidArgument
from embank_kernels.pooling import embedding_bag, embedding_bag_backward

__all__ = ["Error", "InvalidArgument", "embedding_bag", "embedding_bag_backward", "expr"]
