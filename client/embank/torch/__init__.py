"""PyTorch modules whose rows live on the shards, and embank's kernels on tensors.

`backward()` only collects a table's gradient, and `Optimizer.step()` pushes it.
"""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"embank.torch needs PyTorch, which cannot be imported ({error}); "
        "pip install 'embank[torch]'"
    ) from error

from embank.torch.attention import AttentionBag
from embank.torch.collection import EmbeddingBagCollection, EmbeddingCollection
from embank.torch.embedding import Embedding, EmbeddingBag
from embank.torch.module import Prefetched
from embank.torch.optimizer import Optimizer
from embank.torch.rprop import Rprop
from embank.torch.sampled import SampledSoftmaxLoss
from embank.torch.softmax import SparseSoftmax, sparse_softmax

__all__ = [
    "AttentionBag",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Optimizer",
    "Prefetched",
    "Rprop",
    "SampledSoftmaxLoss",
    "SparseSoftmax",
    "sparse_softmax",
]
