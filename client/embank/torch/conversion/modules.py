"""The classes that converted modules take.

A module keeps its identity, and with it its hooks and every reference to it. It stays an instance
of PyTorch's class, so that code which looks for embeddings finds it, and is told if it cannot work.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, cast

import torch
from torch import Tensor

from embank.lookups.pooling import Bags, PoolingMode, Rows
from embank.table import Table
from embank.tables.open_table import OpenTable
from embank.torch import nested
from embank.torch.arrays import to_host
from embank.torch.conversion import rows
from embank.torch.conversion.lookups import Need, look_up
from embank.torch.conversion.stand_in import StandIn, check_stamps
from embank.torch.guards import check_forward, not_compiled
from embank.torch.holder import TableHolder
from embank.torch.weights import Local
from embank_kernels.errors import InvalidArgument

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_OWN_HOOKS = ("forward", *_HOOKS)
_GLOBAL_HOOKS = tuple(f"_global{kind}" for kind in _HOOKS)


class Converted(TableHolder):
    """The stand-in is the parameter called "weight", so names of parameters stay as they were."""

    num_embeddings: int
    padding_idx: int | None
    max_norm: float | None
    scale_grad_by_freq: bool
    stand_in: StandIn
    was_on_meta: bool

    @property
    def table(self) -> Table:
        """The table that holds the rows."""
        return self.stand_in.table

    @property
    def weight(self) -> NoReturn:
        raise InvalidArgument(
            f"the module has no .weight, since its rows are in {self.stand_in.label}. Call it on "
            "ids, or use module.table.read and module.table.write, module.state_dict() or "
            "module.requires_grad_(); or leave it out by convert(..., include=...)"
        )

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise self.stand_in.cannot_be_copied()

    def reset_parameters(self) -> None:
        """Do nothing after `to_empty`, since the rows have their first values already.

        Raises:
            InvalidArgument: The weight was not on the meta device, or the table has been trained.
        """
        if not self.was_on_meta or self.stand_in.stamp.steps:
            raise InvalidArgument(
                f"reset_parameters cannot reach {self.stand_in.label}; call it before convert, "
                'and convert a new model with if_exists="overwrite" to start again'
            )

    def extra_repr(self) -> str:
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return f"{self.stand_in.label}, {super().extra_repr()}"

    @abc.abstractmethod
    def need(self, *inputs: Any, **options: Any) -> Need:
        """Check the arguments of `forward`, and return the lookup that they ask for."""

    def _held_tables(self) -> list[OpenTable]:
        return [self.stand_in.open_table]

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise InvalidArgument(
            f"DataParallel cannot copy the module on {self.stand_in.label}; use "
            "DistributedDataParallel"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their like change the output. The table keeps its type."""
        stand_in = self.stand_in
        probe = fn(torch.empty(0, dtype=stand_in.dtype, device=stand_in.device))
        widest = max(stand_in.open_table.spec.compute_type.itemsize, stand_in.dtype.itemsize)
        if probe.is_meta or probe.dtype.itemsize > widest:
            raise InvalidArgument(
                f"{stand_in.label} cannot follow the model to {probe.dtype} on {probe.device}; "
                "move the model before convert"
            )
        stand_in.move_to(probe.device, probe.dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        check_modules([self])
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight"] = rows.saved(self.stand_in)

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "weight"
        if key in state_dict:
            try:
                rows.load(self.stand_in, key, state_dict[key])
            except InvalidArgument as error:
                error_msgs.append(str(error))
            # PyTorch's own code does the rest, and copies the stand-in onto itself.
            state_dict = {**state_dict, key: self.stand_in.detach()}
        metadata = {**local_metadata, "assign_to_params_buffers": False}
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _output(self, values: Tensor) -> Tensor:
        return values.to(self.stand_in.dtype)


class ConvertedEmbedding(Converted, torch.nn.Embedding):  # type: ignore[misc]
    """A `torch.nn.Embedding` whose rows are in `table`."""

    def forward(self, input: Tensor) -> Tensor:
        """Look rows up, as `torch.nn.Embedding` does.

        Args:
            input: Ids of any shape, which may be nested.

        Returns:
            A tensor shaped `input.shape + (dim,)`.

        Raises:
            InvalidArgument: An id is outside the table, or the module was changed in a way that
                cannot reach the table.
        """
        return _forward(self, input)

    def need(self, input: Any) -> Need:
        finish = self._output
        if nested.is_nested(input):
            input, nest = nested.flat_ids(input)
            finish = lambda values: nest(self._output(values))  # noqa: E731
        query = Rows(self.table, to_host(input))
        return Need(self.stand_in, query, finish, padding_idx=self.padding_idx)


class ConvertedEmbeddingBag(Converted, torch.nn.EmbeddingBag):  # type: ignore[misc]
    """A `torch.nn.EmbeddingBag` whose rows are in `table`."""

    def forward(
        self,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pool rows in bags, as `torch.nn.EmbeddingBag` does.

        Args:
            input: The ids, 1-D with `offsets`, or 2-D or jagged with one bag in each line.
            offsets: Where each bag starts in 1-D `input`.
            per_sample_weights: A factor for each id, shaped as `input`. It needs `mode="sum"`.

        Returns:
            A tensor shaped `(bags, dim)`.

        Raises:
            InvalidArgument: An id is outside the table, an argument has a wrong type or shape, or
                the module was changed in a way that cannot reach the table.
        """
        return _forward(self, input, offsets, per_sample_weights)

    def need(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Need:
        if nested.is_nested(input):
            input, offsets, per_sample_weights = nested.flat_bags(
                input, offsets, per_sample_weights, self.include_last_offset
            )
        query = Bags(
            self.table,
            to_host(input),
            to_host(offsets),
            mode=cast(PoolingMode, self.mode),
            per_sample_weights=to_host(per_sample_weights),
            padding_idx=self.padding_idx,
            include_last_offset=self.include_last_offset,
        )
        return Need(self.stand_in, query, self._output, per_sample_weights)


@not_compiled
def _forward(module: Converted, *inputs: Tensor | None) -> Tensor:
    begin_forward([module])
    return look_up([module.need(*inputs)])[0]


def begin_forward(modules: Sequence[Converted]) -> None:
    check_forward(modules[0], any(module.stand_in.requires_grad for module in modules))
    check_modules(modules)


def check_modules(modules: Sequence[Converted]) -> None:
    """Refuse what was done to them since `convert`, and does not reach their tables."""
    for module in modules:
        if module._parameters.get("weight") is not module.stand_in:  # noqa: SLF001
            raise InvalidArgument(
                f"the parameter that stands for {module.stand_in.label} was replaced, as FSDP, "
                "DeepSpeed and functional_call do, but its rows were not; leave the module out of "
                "those, as by FSDP's ignored_states"
            )
        if module.max_norm is not None or module.scale_grad_by_freq:
            raise InvalidArgument(
                f"the module on {module.stand_in.label} has max_norm or scale_grad_by_freq, but a "
                "table has neither: set them to None and False"
            )
        if module.stand_in.is_overwritten:
            raise InvalidArgument(
                f"a later convert has overwritten {module.stand_in.label}, so this model's rows "
                "are gone; give each model a name of its own"
            )
    stand_ins = [module.stand_in for module in modules]
    check_stamps(stand_ins)
    rows.check_unedited(stand_ins)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    everywhere = vars(torch.nn.modules.module)
    return any(map(vars(module).get, _OWN_HOOKS)) or any(map(everywhere.get, _GLOBAL_HOOKS))


def turn_into_converted(module: Local, new: StandIn) -> None:
    """Swap the module's weight for the stand-in, and its class for the converted one."""
    old = module.weight
    is_bag = isinstance(module, torch.nn.EmbeddingBag)
    module.sparse = False  # DDP would otherwise expect a sparse gradient of the stand-in.
    module.weight = new
    # Through `vars`, since `setattr` would list the stand-in as a second parameter.
    vars(module).update(stand_in=new, was_on_meta=old.is_meta)
    module.__class__ = ConvertedEmbeddingBag if is_bag else ConvertedEmbedding
