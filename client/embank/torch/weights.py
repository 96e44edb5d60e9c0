"""Moving the weights of PyTorch's own modules to a table, and back."""

import numpy as np
import torch

from embank.client import Client, session_of
from embank.table import Table
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.handle import open_table_of
from embank.tables.open_table import checked_chunk
from embank.torch.arrays import as_tensor, to_host
from embank_kernels.dtypes import INT64, float_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Normal
from embank_kernels.optim.optimizer import Optimizer, trace
from embank_protos.codecs.modes import Mode
from embank_protos.spec import TableSpec, default_seed

Local = torch.nn.Embedding | torch.nn.EmbeddingBag


def table_of(
    module: Local,
    kind: type[Local],
    client: Client,
    name: str,
    optimizer: Optimizer | None,
    update: Mode | None,
    exist_ok: bool,
) -> Table:
    """The table that `create_table` makes by default, which nobody can use until it is filled."""
    if not isinstance(module, kind):
        raise InvalidArgument(
            f"module is a {type(module).__name__}, but must be a torch.nn.{kind.__name__}"
        )
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise InvalidArgument(
            f"the module has max_norm={module.max_norm} and scale_grad_by_freq="
            f"{module.scale_grad_by_freq}, but a table has neither: set them to None and False"
        )
    rows, dim = module.weight.shape
    spec = TableSpec(
        name=name,
        dim=dim,
        rows=rows,
        dtype=float_type(module.weight.dtype),
        master_weights=True,
        init=Normal(),
        seed=default_seed(name),
        rule=None if optimizer is None else trace(optimizer),
    )
    chunk = checked_chunk(spec, np.arange(rows, dtype=INT64), to_host(module.weight), None)
    session = session_of(client)
    ref = Catalog(session).create(
        spec, update, exist_ok, lambda new: bulk.write(session, new, chunk)
    )
    return Table(session, ref)


def weight_of(table: Table) -> torch.Tensor:
    spec = open_table_of(table).spec
    if spec.rows is None:
        raise InvalidArgument(
            f"{spec.label} takes any id, but PyTorch's modules need rows numbered from 0; "
            "use table.scan() or table.export(path)"
        )
    return as_tensor(table.read(np.arange(spec.rows, dtype=INT64)))
