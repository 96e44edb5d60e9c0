"""Modules that stand in for `torch.nn.Embedding` and `torch.nn.EmbeddingBag`."""

import warnings
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from embank.client import Client
from embank.lookups.pooling import Bags, PoolingMode, Rows
from embank.table import Table
from embank.torch import nested
from embank.torch.arrays import as_tensor, device_of, to_host
from embank.torch.holder import described
from embank.torch.module import Need, OneTableModule, Plan, Prefetched
from embank.torch.weights import table_of, weight_of
from embank_kernels.bags import check_mode, padding_id
from embank_kernels.checks import as_flag
from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.optimizer import Optimizer
from embank_protos.codecs.modes import Mode


class _RowsKey(str):
    """The key of a plain module's weight in a state dict, which explains itself when formatted.

    A module is not told whether a load is strict, so it cannot raise an error of its own. PyTorch's
    error formats the unexpected keys.
    """

    def __format__(self, spec: str) -> str:
        return (
            f"{super().__format__(spec)} (this module's rows are on the shards, and not in its "
            "state_dict. Load the plain model and then move it with from_torch, or use "
            "embank.torch.convert, whose models load such a state_dict)"
        )


class _RowsModule(OneTableModule):
    def __init__(self, table: Table, padding_idx: int | None) -> None:
        super().__init__(table)
        rows = self._open_table.spec.rows
        self.padding_idx = None if padding_idx is None else padding_id(padding_idx, rows)

    @property
    def num_embeddings(self) -> int | None:
        """The table's `rows`, or `None` for a table that takes any id."""
        return self._open_table.spec.rows

    @property
    def embedding_dim(self) -> int:
        """The width of a row."""
        return self.table.dim

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "weight":
                raise
        raise AttributeError(
            f"{described(self)} has no weight, since its rows are on the shards; "
            "use its table.read(ids) and table.write(ids, values), or its to_torch()"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # A subclass may have a use for the name.
        if name == "weight" and type(self) in (Embedding, EmbeddingBag):
            raise InvalidArgument(
                f"{described(self)} would ignore a weight that is assigned, tied or passed to "
                "functional_call, since its rows are on the shards; set them with table.write, "
                "or keep a torch.nn module for a weight that another layer shares"
            )
        super().__setattr__(name, value)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if (key := f"{prefix}weight") in unexpected_keys:
            unexpected_keys[unexpected_keys.index(key)] = _RowsKey(key)
            warnings.warn(f"not loaded: {_RowsKey(key)}", stacklevel=1)


class EmbeddingBag(_RowsModule):
    """`torch.nn.EmbeddingBag` on a table. `embank.torch.Optimizer` trains it.

    Args:
        table: The table that holds the rows.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        padding_idx: An id that is left out of the bags. A negative one counts from the end of a
            table with `rows`.
        include_last_offset: Whether `offsets` has one more element, the number of ids.

    Raises:
        InvalidArgument: `table` is not a `Table`, or `mode` or `padding_idx` is out of range.
    """

    def __init__(
        self,
        table: Table,
        *,
        mode: PoolingMode = "mean",
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> None:
        super().__init__(table, padding_idx)
        check_mode(mode, weighted=False)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.EmbeddingBag,
        client: Client,
        name: str,
        *,
        optimizer: Optimizer | None,
        update: Mode | None = None,
        exist_ok: bool = True,
    ) -> Self:
        """Move the weights of a `torch.nn.EmbeddingBag` to a table.

        Every trainer may call this at once, and the first one's weights win. An equal table that
        exists already keeps its rows, so a restarted trainer does not undo the training. That
        gives a warning, unless it is untrained and has these weights or another trainer's.

        Args:
            module: The module to copy. It is left as it is.
            client: The client that creates the table.
            name: The table's name.
            optimizer: The table's update rule, from `embank.optim`. `None` makes a frozen table.
            update: The update mode, `Async(...)` or `Sync(...)`, of a new or an existing table.
                `None` leaves it as it is, which for a new one is `Async()`.
            exist_ok: Whether to open an equal table that exists already.

        Returns:
            A module on the table, with the settings of `module`.

        Raises:
            InvalidArgument: `module` is of another class, has `max_norm` or `scale_grad_by_freq`,
                or has weights that are not finite.
            AlreadyExists: The name is taken, and the table differs or `exist_ok` is False.
        """
        table = table_of(module, torch.nn.EmbeddingBag, client, name, optimizer, update, exist_ok)
        moved = cls(
            table,
            mode=cast(PoolingMode, module.mode),
            padding_idx=module.padding_idx,
            include_last_offset=module.include_last_offset,
        )
        return moved if module.weight.requires_grad else moved.requires_grad_(False)

    def to_torch(self) -> torch.nn.EmbeddingBag:
        """Copy the table's rows into a `torch.nn.EmbeddingBag`.

        Returns:
            A module on the CPU with these settings.

        Raises:
            InvalidArgument: The table has no `rows`.
        """
        module: torch.nn.EmbeddingBag = torch.nn.EmbeddingBag.from_pretrained(
            weight_of(self.table),
            freeze=not self._requires_grad,
            mode=self.mode,
            padding_idx=self.padding_idx,
            include_last_offset=self.include_last_offset,
        )
        return module

    def forward(
        self,
        input: Tensor | Prefetched,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
    ) -> Tensor:
        """Pool rows in bags.

        Args:
            input: The ids, 1-D with `offsets`, or 2-D or jagged with one bag in each line. Or the
                result of `prefetch`, alone.
            offsets: Where each bag starts in 1-D `input`.
            per_sample_weights: A factor for each id, shaped as `input`. It needs `mode="sum"`, and
                may require a gradient.

        Returns:
            A tensor shaped `(bags, dim)`, in the table's type and on the device of the ids.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, an argument has a wrong type or
                shape, or a prefetched lookup is used twice or by another module.
        """
        return self._forward(input, offsets, per_sample_weights)

    def extra_repr(self) -> str:
        """Describe the module, for `repr`.

        Returns:
            Its settings, on one line.
        """
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _plan(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> Plan[Tensor]:
        if nested.is_nested(input):
            input, offsets, per_sample_weights = nested.flat_bags(
                input, offsets, per_sample_weights, self.include_last_offset
            )
        bags = Bags(
            self.table,
            to_host(input),
            to_host(offsets),
            mode=self.mode,
            per_sample_weights=to_host(per_sample_weights),
            padding_idx=self.padding_idx,
            include_last_offset=self.include_last_offset,
        )
        return [Need(bags, device_of(input), per_sample_weights)], lambda pooled: pooled


class Embedding(_RowsModule):
    """`torch.nn.Embedding` on a table. `embank.torch.Optimizer` trains it.

    Args:
        table: The table that holds the rows.
        padding_idx: An id that gets no gradient. A negative one counts from the end of a table
            with `rows`.
        zero_padding: Whether `padding_idx` gives zeros, whatever its row holds, as in a new
            `torch.nn.Embedding`. `False` gives its row, as in a pretrained one.

    Raises:
        InvalidArgument: `table` is not a `Table`, or `padding_idx` is out of range.
    """

    def __init__(
        self, table: Table, *, padding_idx: int | None = None, zero_padding: bool = True
    ) -> None:
        super().__init__(table, padding_idx)
        self.zero_padding = as_flag("zero_padding", zero_padding)

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Embedding,
        client: Client,
        name: str,
        *,
        optimizer: Optimizer | None,
        update: Mode | None = None,
        exist_ok: bool = True,
    ) -> Self:
        """Move the weights of a `torch.nn.Embedding` to a table.

        Every trainer may call this at once, and the first one's weights win. An equal table that
        exists already keeps its rows, so a restarted trainer does not undo the training. That
        gives a warning, unless it is untrained and has these weights or another trainer's.

        Args:
            module: The module to copy. It is left as it is.
            client: The client that creates the table.
            name: The table's name.
            optimizer: The table's update rule, from `embank.optim`. `None` makes a frozen table.
            update: The update mode, `Async(...)` or `Sync(...)`, of a new or an existing table.
                `None` leaves it as it is, which for a new one is `Async()`.
            exist_ok: Whether to open an equal table that exists already.

        Returns:
            A module on the table, with the settings of `module`.

        Raises:
            InvalidArgument: `module` is of another class, has `max_norm` or `scale_grad_by_freq`,
                or has weights that are not finite.
            AlreadyExists: The name is taken, and the table differs or `exist_ok` is False.
        """
        table = table_of(module, torch.nn.Embedding, client, name, optimizer, update, exist_ok)
        moved = cls(table, padding_idx=module.padding_idx)
        moved.zero_padding = False
        return moved if module.weight.requires_grad else moved.requires_grad_(False)

    def to_torch(self) -> torch.nn.Embedding:
        """Copy the table's rows into a `torch.nn.Embedding`.

        Returns:
            A module on the CPU with these settings, which gives the same outputs.

        Raises:
            InvalidArgument: The table has no `rows`.
        """
        weight = weight_of(self.table)
        if self.padding_idx is not None and self.zero_padding:
            weight[self.padding_idx] = 0
        module: torch.nn.Embedding = torch.nn.Embedding.from_pretrained(  # type: ignore[no-untyped-call]
            weight, freeze=not self._requires_grad, padding_idx=self.padding_idx
        )
        return module

    def forward(self, input: Tensor | Prefetched) -> Tensor:
        """Look rows up.

        Args:
            input: Ids of any shape, which may be nested, or the result of `prefetch`.

        Returns:
            A tensor shaped `input.shape + (dim,)`, in the table's type and on the device of the
            ids.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, an argument has a wrong type or
                shape, or a prefetched lookup is used twice or by another module.
        """
        return self._forward(input)

    def _plan(self, input: Any) -> Plan[Tensor]:
        if nested.is_nested(input):
            flat, nest = nested.flat_ids(input)
            needs, finish = self._plan(flat)
            return needs, lambda *results: nest(finish(*results))
        table = self.table
        device = device_of(input)
        if self.padding_idx is None:
            return [Need(Rows(table, to_host(input)), device)], lambda rows: rows
        ids = self._open_table.checked_ids(to_host(input))
        shape = (*ids.shape, table.dim)
        bags = Bags(table, ids.reshape(-1, 1), mode="sum", padding_idx=self.padding_idx)
        needs = [Need(bags, device)]
        if self.zero_padding or not (is_padding := ids == self.padding_idx).any():
            return needs, lambda rows: rows.reshape(shape)

        def with_padding(rows: Tensor, padding: Tensor) -> Tensor:
            mask = as_tensor(np.asarray(is_padding)).to(device)[..., None]
            return torch.where(mask, padding.detach(), rows.reshape(shape))

        return [*needs, Need(Rows(table, self.padding_idx), device)], with_padding
