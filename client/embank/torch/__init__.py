"""PyTorch modules whose rows live on the shards, and embank's kernels on tensors.

`convert` moves a model's own embeddings there, and its loop stays as it is. The other modules are
built on tables: `backward()` only collects their gradients, and `Optimizer.step()` pushes them.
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
from embank.torch.conversion.convert import convert
from embank.torch.conversion.together import lookup_all
from embank.torch.embedding import Embedding, EmbeddingBag
from embank.torch.joining import join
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
    "convert",
    "join",
    "lookup_all",
    "sparse_softmax",
]
