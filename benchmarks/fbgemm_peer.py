"""FBGEMM's batched tables with fused Adagrad, the fastest that PyTorch users have on a CPU."""

import warnings

import torch

from benchmarks.workloads import EPS, LR, Workload

with warnings.catch_warnings(action="ignore"):
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as options
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType


class FusedTables:
    """Rows and gradients are `(bags, tables * dim)`. Ids are flat, table after table."""

    def __init__(self, workload: Workload) -> None:
        place = options.EmbeddingLocation.HOST, training.ComputeDevice.CPU
        self._module = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(workload.rows, workload.dim, *place)] * workload.tables,
            optimizer=EmbOptimType.EXACT_ADAGRAD,
            learning_rate=LR,
            eps=EPS,
            bounds_check_mode=options.BoundsCheckMode.NONE,
        )
        for table, weight in enumerate(self._module.split_embedding_weights()):
            weight.copy_(torch.from_numpy(workload.first_rows(table)))
        # Bags are of one size, so offsets need not travel.
        self._offsets = torch.arange(workload.tables * workload.bags + 1) * workload.bag_size

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """The result's `backward` applies the update."""
        return self._module(ids.long(), self._offsets)

    def lookup(self, ids: torch.Tensor) -> torch.Tensor:
        """Keeps the graph, so that `push` needs no ids."""
        self._pooled = self.forward(ids)
        return self._pooled.detach()

    def push(self, gradient: torch.Tensor) -> None:
        self._pooled.backward(gradient)
