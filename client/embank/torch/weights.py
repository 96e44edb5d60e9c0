"""Moving the weights of PyTorch's own modules to a table, and back."""

import warnings

import numpy as np
import torch

from embank.client import Client, session_of
from embank.sharding.table_ref import TableRef
from embank.table import Table
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank.tables.handle import open_table_of
from embank.tables.write_checks import checked_chunk
from embank.torch.arrays import as_tensor, to_host
from embank.torch.param_groups import trainers_of
from embank_kernels.dtypes import INT64, float_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Normal
from embank_kernels.optim.optimizer import Optimizer, trace
from embank_protos.codecs.modes import Mode
from embank_protos.spec import TableSpec, default_seed

Local = torch.nn.Embedding | torch.nn.EmbeddingBag
_SAMPLED_ROWS = 256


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
    filled: list[TableRef] = []

    def fill(new: TableRef) -> None:
        bulk.write(session, new, chunk)
        filled.append(new)

    table = Table(session, Catalog(session).create(spec, update, exist_ok, fill))
    if not filled and (state := _why_weights_differ(table, module.weight)):
        warnings.warn(
            f"{open_table_of(table).spec.label} exists already and {state}, so it keeps its rows "
            "and the module's weights are ignored. That suits a run that resumes. Give a new run "
            "tables of its own with connect(namespace=...) or $EMBANK_NAMESPACE",
            stacklevel=3,
        )
    return table


def _why_weights_differ(table: Table, weight: torch.Tensor) -> str | None:
    """`None` if they may be the table's, or those of another trainer of this run are."""
    opened = open_table_of(table)
    infos = Catalog(opened.session).describe(opened.spec.name)
    if any(info and info.updates for info in infos):
        return "has been trained"
    if trainers_of(opened.ref) > 1:
        return None
    ids = np.linspace(0, len(weight) - 1, min(len(weight), _SAMPLED_ROWS)).astype(INT64)
    is_equal = np.array_equal(table.read(ids), to_host(weight.detach()[ids]))
    return None if is_equal else "holds other weights"


def weight_of(table: Table) -> torch.Tensor:
    spec = open_table_of(table).spec
    if spec.rows is None:
        raise InvalidArgument(
            f"{spec.label} takes any id, but PyTorch's modules need rows numbered from 0; "
            "use table.scan() or table.export(path)"
        )
    return as_tensor(table.read(np.arange(spec.rows, dtype=INT64)))
