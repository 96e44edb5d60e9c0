"""In a table without `rows`, every module takes a uint64 id as the int64 of the same bits."""

import pytest
import torch

import embank
import embank.torch as remote

SIGNED = torch.tensor([[-(2**63), 5], [-1, 7]])


class Jagged:
    """The least that a collection needs of a `KeyedJaggedTensor`: no optional method."""

    def __init__(self, ids):
        self.keys = lambda: ["a"]
        self.values = lambda: ids.reshape(-1)
        self.lengths = lambda: torch.tensor([2, 2])
        self.weights_or_none = lambda: None


CALLS = {
    "embedding": lambda table, ids: remote.Embedding(table)(ids),
    "bag": lambda table, ids: remote.EmbeddingBag(table)(ids),
    "collection": lambda table, ids: remote.EmbeddingBagCollection({"a": table})({"a": ids})["a"],
    "jagged": lambda table, ids: remote.EmbeddingBagCollection({"a": table})(Jagged(ids))["a"],
    "sampled": lambda table, ids: remote.SampledSoftmaxLoss(table)(torch.ones(2, 2), *ids),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_unsigned_ids_are_the_same_bits(client, call):
    table = client.create_table("t", dim=2, optimizer=embank.optim.SGD())
    assert torch.equal(call(table, SIGNED.view(torch.uint64)), call(table, SIGNED))
    numbered = client.create_table("numbered", rows=8, dim=2, optimizer=embank.optim.SGD())
    with pytest.raises(embank.InvalidArgument, match=r"fit in int64|rows 0 to 7"):
        call(numbered, SIGNED.view(torch.uint64))
