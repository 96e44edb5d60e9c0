"""embank's kernels, on NumPy or CuPy arrays and without a server.

The public interface is the names in `__all__`. Each checks its arguments, finds the device that
holds the arrays, and runs the kernel that a shard would.
"""

from embank_kernels import expr
from embank_kernels.errors import Error, InvalidArgument
from embank_kernels.pooling import embedding_bag, embedding_bag_backward
from embank_kernels.rprop import rprop_
from embank_kernels.sparse.arrays import Coo, Csr
from embank_kernels.sparse.softmax import sparse_softmax, sparse_softmax_backward

__all__ = [
    "Coo",
    "Csr",
    "Error",
    "InvalidArgument",
    "embedding_bag",
    "embedding_bag_backward",
    "expr",
    "rprop_",
    "sparse_softmax",
    "sparse_softmax_backward",
]
