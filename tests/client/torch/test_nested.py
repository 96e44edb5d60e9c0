"""Nested tensors of ids, against PyTorch's modules."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
import embank.torch as remote
from tests.client.torch.pairs import Pair
from tests.client.torch.tables import DIM, ROWS, new_table
from tests.harness.needs import needs_torch

needs_jagged = needs_torch("2.6", "its own modules lack jagged tensors to compare with")

VALUES, OFFSETS = torch.tensor([1, 2, 0, 2, 7]), torch.tensor([0, 3, 3, 5])


def jagged(values=VALUES, offsets=OFFSETS):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def with_gaps(padded):
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    return torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"include_last_offset": True}])
@needs_jagged
def test_jagged_bags_train_as_in_pytorch(client, mode, options):
    def backward(model):
        output = model(jagged())
        output.sum().backward()
        return output

    Pair(client, nn.EmbeddingBag(ROWS, DIM, mode=mode, **options)).assert_trains_alike(backward)


@pytest.mark.parametrize("collected", [False, True])
@needs_jagged
def test_jagged_weights_get_their_gradient(client, collected):
    pair = Pair(client, nn.EmbeddingBag(ROWS, DIM, mode="sum"))
    bags = remote.EmbeddingBagCollection({"a": pair.table})

    def backward(model):
        weights = torch.linspace(1, 2, len(VALUES), requires_grad=True)
        given = jagged(), None, jagged(weights)
        output = bags({"a": given})["a"] if collected and model is pair.moved else model[0](*given)
        output.square().sum().backward()
        return output, weights.grad

    pair.assert_trains_alike(backward)


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("values", [VALUES, VALUES[:, None] + torch.arange(2)], ids=["2-D", "3-D"])
@needs_jagged
def test_jagged_rows_keep_the_structure_of_the_ids(client, padding, values):
    ids = jagged(values)
    pair = Pair(client, nn.Embedding.from_pretrained(torch.randn(ROWS, DIM), False, padding))

    def backward(model):
        rows = model[0](ids)
        assert rows.shape == (*ids.shape, DIM)
        rows.values().square().sum().backward()
        return rows.unbind()

    pair.assert_trains_alike(backward)


@needs_jagged
def test_jagged_rows_pad_to_the_longest_bag(client):
    pair, parts = Pair(client), [VALUES[:3], VALUES[3:]]
    ids = torch.nested.nested_tensor(parts, layout=torch.jagged)
    expected = pair.plain[0](ids).to_padded_tensor(0)
    assert_close(pair.moved[0](ids).to_padded_tensor(0), expected)
    rows = remote.EmbeddingCollection({"a": pair.table})({"a": ids})
    assert_close(rows["a"].to_padded_tensor(0), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_strided_nested_ids_give_pytorchs_rows(client):
    pair, ids = Pair(client), torch.nested.nested_tensor([VALUES[:3], VALUES[3:]])
    assert_close(pair.moved[0](ids).unbind(), pair.plain[0](ids).unbind())


def test_ids_in_gaps_are_left_out(client):
    pair = Pair(client, nn.EmbeddingBag(ROWS, DIM, mode="sum"))
    ids, weight = with_gaps(torch.arange(6).view(2, 3)), pair.plain[0].weight
    assert_close(pair.moved[0](ids), torch.stack([weight[1] + weight[2], weight[3]]))
    assert_close(remote.Embedding(pair.table)(ids).unbind(), (weight[1:3], weight[3:4]))


def test_attention_takes_jagged_bags(client):
    attention, query = remote.AttentionBag(new_table(client)), torch.randn(3, DIM)
    assert_close(attention(query, jagged()), attention(query, VALUES, OFFSETS[:-1]))


def test_arguments_that_do_not_suit_jagged_bags_are_named(client):
    bag, ones = remote.EmbeddingBag(new_table(client), mode="sum"), torch.ones(len(VALUES))
    for arguments, message in [
        ((jagged(), OFFSETS), "has its own offsets"),
        ((jagged(), None, ones), "weights must be one too"),
        ((jagged(), None, jagged(ones, torch.tensor([0, 1, 3, 5]))), "lengths differ"),
        ((jagged(VALUES[:, None]),), "of 3 dimensions"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            bag(*arguments)
