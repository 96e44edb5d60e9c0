"""embank: a sharded parameter server for embedding tables.

The public interface is the names below, those in `init`, `optim` and `expr`, `embank.torch` and
`embank.jax`.
"""

from embank import forking  # noqa: F401  It must come before anything that imports grpc.

# isort: split

from embank import expr, init, optim
from embank.changes.gradient import FeatureGradient, Gradient
from embank.client import Client, connect
from embank.hashing import hash_ids
from embank.local import LocalCluster
from embank.lookups.attention import Attention, Candidates
from embank.lookups.features import FeatureLookup, Features
from embank.lookups.pooling import Bags, Rows
from embank.lookups.query import Lookup
from embank.parameter import Parameter
from embank.rpc.tls import TLS
from embank.table import Table
from embank.tables.changes import Changes
from embank.tables.open_table import TableInfo
from embank_kernels.errors import (
    AlreadyExists,
    DataLoss,
    Error,
    Internal,
    InvalidArgument,
    NotFound,
    OutcomeUnknown,
    PermissionDenied,
    ResourceExhausted,
    StepTimeout,
    Unauthenticated,
    Unavailable,
)
from embank_kernels.sparse.arrays import Coo, Csr
from embank_protos.codecs.modes import Async, Sync

__all__ = [
    "TLS",
    "AlreadyExists",
    "Async",
    "Attention",
    "Bags",
    "Candidates",
    "Changes",
    "Client",
    "Coo",
    "Csr",
    "DataLoss",
    "Error",
    "FeatureGradient",
    "FeatureLookup",
    "Features",
    "Gradient",
    "Internal",
    "InvalidArgument",
    "LocalCluster",
    "Lookup",
    "NotFound",
    "OutcomeUnknown",
    "Parameter",
    "PermissionDenied",
    "ResourceExhausted",
    "Rows",
    "StepTimeout",
    "Sync",
    "Table",
    "TableInfo",
    "Unauthenticated",
    "Unavailable",
    "connect",
    "expr",
    "hash_ids",
    "init",
    "optim",
]
