"""`convert`: everything is checked, then the tables are made, and last the model is changed."""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, get_args

import torch
import torch.distributed as dist

from embank.client import Client, session_of
from embank.session import Session
from embank.table import Table
from embank.tables.warning import warn
from embank.torch.conversion import creating, stepping, torchrec
from embank.torch.conversion.checks import Chosen, choose, named
from embank.torch.conversion.creating import IfExists, Plan
from embank.torch.conversion.modules import turn_into_converted
from embank.torch.conversion.rows import check_finite
from embank.torch.conversion.schedule import warn_of_kept_lr
from embank.torch.conversion.stand_in import Conversion, StandIn
from embank.torch.ranks import group_size, launched_size
from embank_kernels.checks import as_finite, as_flag, as_integer
from embank_kernels.dtypes import table_type
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.init import Init, Normal
from embank_kernels.optim.optimizer import Optimizer, trace
from embank_protos.codecs.modes import Mode, Sync, encode_mode
from embank_protos.spec import TableSpec, default_seed

Model = TypeVar("Model", bound=torch.nn.Module)
Rules = Optimizer | Mapping[str, Optimizer | None] | None

_TABLE_OPTIONS = (
    *("rows", "init", "seed", "dtype", "master_weights"),
    *("admit_after", "max_rows", "expire_after", "unknown", "shards", "storage"),
)
_stand_ins: "weakref.WeakValueDictionary[int, StandIn]" = weakref.WeakValueDictionary()


def convert(
    model: Model,
    client: Client,
    *,
    optimizer: Rules,
    name: str = "model",
    include: str | Iterable[str] | None = None,
    update: Mode | None = None,
    if_exists: IfExists = "error",
    table_options: Mapping[str, object] | None = None,
    schedule: bool = True,
    reference_lr: float | None = None,
    state_dict_limit: int = 2**30,
) -> Model:
    """Move a model's `nn.Embedding` and `nn.EmbeddingBag` weights to tables, in place.

    An unchanged loop then trains the tables, each by its own rule, whenever a `torch.optim`
    optimizer made from `model.parameters()` steps. Clipping, freezing, `GradScaler`, schedulers,
    DDP and state dicts reach them. What cannot reach them raises. Call this before making the
    optimizer and before wrapping the model in DDP, on every rank. Rank 0's weights win.

    Args:
        model: The model. A weight on the `meta` device becomes a table with the distribution that
            PyTorch or TorchRec would give it, and its rows are never in this process.
        client: The client that creates the tables.
        optimizer: The tables' update rule, from `embank.optim`, or one for each module's path.
            `None` makes a frozen table.
        name: The table of the module at `path` is named `{name}/{path}`.
        include: The paths of the modules to convert, as in `named_modules()`. `None` takes all.
        update: The update mode. With several ranks, `None` is `Sync`, averaged as DDP does.
        if_exists: What to do if a table's name is taken: raise an "error", "keep" the table with
            its rows, to resume, or "overwrite" it.
        table_options: Further arguments of `Client.create_table`, such as `shards` or `dtype`.
        schedule: Whether a table's `lr` is scaled as that of its parameter group is.
        reference_lr: The group's `lr` at which a table has its rule's own. `None` takes the
            optimizer's default, or where a scheduler starts.
        state_dict_limit: The most bytes of rows that one table puts in a state dict. A larger one
            gives a warning, and a reference that is checked when it is loaded.

    Returns:
        `model`. Each converted module has its `Table` as `module.table`.

    Raises:
        InvalidArgument: An argument is malformed, or a module cannot be converted: it is a
            subclass, has `max_norm`, or shares its weight with another layer. Nothing has changed.
        AlreadyExists: A table's name is taken, or a table to keep differs. Nothing has changed.
        ResourceExhausted: A table does not fit. The model has not changed.
    """
    if not isinstance(client, Client):
        raise InvalidArgument(f"client is {client!r}, but must be a Client, from embank.connect")
    if if_exists not in get_args(IfExists):
        raise InvalidArgument(
            f'if_exists is {if_exists!r}, but must be "error", "keep" or "overwrite"'
        )
    if reference_lr is not None and as_finite("reference_lr", reference_lr) <= 0:
        raise InvalidArgument(f"reference_lr is {reference_lr}, but must be > 0")
    limit = as_integer("state_dict_limit", state_dict_limit, 0)
    world_size = group_size() or launched_size()
    mode = Sync(world_size) if update is None and world_size > 1 else update
    if mode is not None:
        encode_mode(mode)
    conversion = Conversion(
        world_size, as_flag("schedule", schedule), reference_lr, mode is not None
    )
    chosen = choose(model, include)
    rules = _rules(optimizer, chosen)
    inits = torchrec.first_values(model)
    options = _checked_options(table_options)
    plans = [
        _plan(own, name, rule, options, inits.get(own.modules[0], Normal(std=1.0)))
        for own, rule in zip(chosen, rules, strict=True)
    ]
    has_reference = [_needs_reference(plan.spec, limit) for plan in plans]

    session = session_of(client)
    is_shared = world_size > 1 or (isinstance(mode, Sync) and mode.trainers > 1)
    if mode is not None and is_shared and _rank(session):
        refs = creating.wait_for_all(session, plans, mode, if_exists)
    else:
        refs = creating.create_all(session, plans, mode, if_exists, is_shared)

    stepping.install_hooks()
    for own, ref, is_large in zip(chosen, refs, has_reference, strict=True):
        stand_in = StandIn(Table(session, ref), conversion, own.weight, is_large)
        if if_exists != "keep":
            stand_in.lr_factor = (ref.id, 1.0)
        elif not schedule:
            warn_of_kept_lr(stand_in)
        if if_exists == "overwrite":
            _disable_earlier(stand_in)
        _stand_ins[id(stand_in)] = stand_in
        for module in own.modules:
            turn_into_converted(module, stand_in)
        stepping.retire(own.weight, ref.spec.label)
    for collection in torchrec.collections_in(model):
        torchrec.batch_lookups(collection)
    return model


def _disable_earlier(stand_in: StandIn) -> None:
    """An overwritten table keeps its lineage, so an earlier model would silently go on with it."""
    lineage = stand_in.open_table.ref.lineage
    rank = stand_in.open_table.session.settings.rank
    for other in list(_stand_ins.values()):
        table = other.open_table
        if (table.ref.lineage, table.session.settings.rank) == (lineage, rank):
            other.is_overwritten = True


def _rank(session: Session) -> int:
    if session.settings.rank is None and group_size():
        session.take_rank(dist.get_rank())
    if session.settings.rank is None:
        raise InvalidArgument(
            "there are several ranks, but this client has none: pass connect(rank=...) or set "
            "$RANK, or call convert after init_process_group, or in Lightning's setup"
        )
    return session.settings.rank


def _rules(optimizer: Rules, chosen: list[Chosen]) -> list[Optimizer | None]:
    if not isinstance(optimizer, Mapping):
        return [optimizer] * len(chosen)
    paths = [path for own in chosen for path in own.paths]
    for path in optimizer:
        if path not in paths:
            raise InvalidArgument(f"optimizer names {path!r}, but the converted paths are {paths}")
    rules = []
    for own in chosen:
        given = [optimizer[path] for path in own.paths if path in optimizer]
        if not given:
            raise InvalidArgument(f"optimizer lacks {own.paths[0]!r}, but needs every module")
        if any(rule != given[0] for rule in given):
            raise InvalidArgument(f"{own.paths} share a weight, so they must have one optimizer")
        rules.append(given[0])
    return rules


def _checked_options(options: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if not isinstance(options, Mapping | None):
        raise InvalidArgument(f"table_options is {options!r}, but must be a dict")
    for option in options or ():
        if option not in _TABLE_OPTIONS:
            raise InvalidArgument(
                f"table_options has {option!r}, but takes only {', '.join(_TABLE_OPTIONS)}"
            )
    return options or {}


def _plan(
    chosen: Chosen, name: str, rule: Optimizer | None, options: Mapping[str, Any], init: Init | None
) -> Plan:
    weight = chosen.weight
    path = chosen.paths[0]
    rows, dim = weight.shape
    try:
        if rule is None and weight.requires_grad:
            raise InvalidArgument(
                "optimizer is None, which makes a frozen table, but its weight requires a "
                "gradient; call requires_grad_(False) on it, or give it a rule"
            )
        if init is None and weight.is_meta and "init" not in options:
            raise InvalidArgument(
                "it is on the meta device and has an init_fn, which the shards cannot run; pass "
                'table_options={"init": ...}, from embank.init'
            )
        if options.get("rows") not in (None, rows):
            raise InvalidArgument(f"rows is {options['rows']}, but must be {rows} or None")
        table_name = f"{name}/{path}" if path else name
        given = {"rows": rows, "init": init or Normal(std=1.0), "master_weights": True, **options}
        given["dtype"] = table_type(options.get("dtype", weight.dtype))
        if given.get("seed") is None:
            given["seed"] = default_seed(table_name)
        traced = None if rule is None else trace(rule)
        spec = TableSpec(name=table_name, dim=dim, rule=traced, **given)
        if not weight.is_meta:
            check_finite("its weight", weight, spec)
            if spec.evicts:
                raise InvalidArgument(
                    "max_rows and expire_after would evict the rows of its weight; make the "
                    "module on the meta device, so that the table starts empty"
                )
    except Error as error:
        raise about(named(path), error) from None
    return Plan(spec, weight, chosen.modules[0].padding_idx)


def _needs_reference(spec: TableSpec, limit: int) -> bool:
    if spec.rows is None:
        why = "takes any id"
    elif (size := spec.rows * spec.dim * spec.read_type.itemsize) > limit:
        why = f"has {size:,} bytes of rows, above state_dict_limit={limit:,}"
    else:
        return False
    warn(
        f"{spec.label} {why}, so state dicts hold only a reference to it, without rows or slots; "
        "save it with client.save whenever you save the model"
    )
    return True
