"""FBGEMM's batched tables with fused Adagrad, the fastest that PyTorch users have on a CPU."""

import warnings

import numpy as np
import torch

from benchmarks.workloads import EPS, LR, SPARE_ROWS, AnyWorkload
from embank_kernels.dtypes import Array

with warnings.catch_warnings(action="ignore"):
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as options
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

WIDTH_MULTIPLE = 4  # FBGEMM refuses other widths.
NO_BOUNDS_CHECK = options.BoundsCheckMode.NONE


class PaddedColumns:
    """Between a workload's columns and FBGEMM's, in which each table's width is rounded up."""

    def __init__(self, workload: AnyWorkload) -> None:
        used = [np.arange(_padded(shape.dim)) < shape.dim for shape in workload.shapes]
        self._used = torch.from_numpy(np.concatenate(used))

    def pad(self, gradient: Array) -> torch.Tensor:
        padded = torch.zeros(len(gradient), len(self._used))
        padded[:, self._used] = torch.from_numpy(gradient)
        return padded

    def unpad(self, pooled: torch.Tensor) -> torch.Tensor:
        return pooled[:, self._used]


class FusedTables:
    """Results and gradients are in `PaddedColumns`. Ids are flat, table after table.

    Every table has a fixed number of rows. One that takes new ids has spare rows for them.
    """

    def __init__(self, workload: AnyWorkload) -> None:
        place = options.EmbeddingLocation.HOST, training.ComputeDevice.CPU
        self._module = training.SplitTableBatchedEmbeddingBagsCodegen(
            [
                (rows + SPARE_ROWS if any_id else rows, _padded(dim), *place)
                for rows, dim, any_id in workload.shapes
            ],
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
            bounds_check_mode=NO_BOUNDS_CHECK,
        )
        for table, weight in enumerate(self._module.split_embedding_weights()):
            rows, dim, _ = workload.shapes[table]
            weight[:rows, :dim] = torch.from_numpy(workload.first_rows(table))
            weight[rows:] = 0
        # If bags are of one size these never change, and lengths need not travel.
        bags = len(workload.shapes) * workload.bags
        self._offsets = torch.arange(bags + 1) * (workload.bag_size or 0)

    def forward(self, ids: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """The result's `backward` applies the update."""
        offsets = self._offsets
        if lengths is not None:
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths.long())
        return self._module(ids.long(), offsets)

    def lookup(self, ids: torch.Tensor, lengths: torch.Tensor | None = None) -> torch.Tensor:
        """Keeps the graph, so that `push` needs no ids."""
        self._pooled = self.forward(ids, lengths)
        return self._pooled.detach()

    def push(self, gradient: torch.Tensor) -> None:
        self._pooled.backward(gradient)


def _padded(dim: int) -> int:
    return dim + -dim % WIDTH_MULTIPLE
