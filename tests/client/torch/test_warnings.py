"""What cannot reach a module without parameters is warned of, and sound programs are not."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
import embank.torch as remote
from embank.torch import neglect
from tests.client.torch.pairs import IDS, Pair
from tests.client.torch.tables import DIM, PLAIN, ROWS, new_table, rows_of

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=["module", "collection"])
def untrained(request, client):
    """A module on a table that takes any id, and a function that makes a backward pass."""
    table = client.create_table("items", dim=DIM, optimizer=PLAIN, init=embank.init.Constant(0))
    if request.param == "module":
        bag = remote.EmbeddingBag(table, mode="sum")
        return bag, lambda ids: (bag(ids) + bag(ids)).sum().backward()
    bags = remote.EmbeddingBagCollection({"a": table})
    return bags, lambda ids: (2 * bags.concatenated({"a": ids})).sum().backward()


def test_the_second_pass_without_an_optimizer_is_warned_of_and_nothing_is_lost(client, untrained):
    module, backward = untrained
    backward(IDS)
    with pytest.warns(UserWarning, match=r'"items" is not being trained.*no embank\.torch\.Opt'):
        backward(IDS)
    backward(IDS)
    remote.Optimizer(module).step()
    assert (client.table("items").read(3) == -6).all()


def test_large_gradients_without_an_optimizer_are_discarded(client, untrained, monkeypatch):
    monkeypatch.setattr(neglect, "_MOST_BYTES", 2000)
    module, backward = untrained
    with warnings.catch_warnings(action="ignore"):
        for ids in torch.arange(1000).view(100, 10, 1):
            backward(ids)
    with pytest.warns(UserWarning, match="were discarded while there was no"):
        optimizer = remote.Optimizer(module)
    optimizer.step()
    assert client.table("items").info().rows <= 2000 / (4 * DIM + 8)


def test_an_optimizer_keeps_every_pass_and_must_step_in_the_end(client, untrained, monkeypatch):
    monkeypatch.setattr(neglect, "_MOST_BYTES", 0)
    monkeypatch.setattr(neglect, "_PASSES_WITHOUT_A_STEP", 4)
    module, backward = untrained
    optimizer = remote.Optimizer(module)
    for _ in range(3):
        backward(IDS)
    with pytest.warns(UserWarning, match="has made no step in 4 passes"):
        backward(IDS)
    optimizer.step()
    assert (client.table("items").read(3) == -8).all()


def test_long_accumulation_is_quiet_until_the_optimizer_is_dropped(untrained, monkeypatch):
    monkeypatch.setattr(neglect, "_PASSES_WITHOUT_A_STEP", 2)
    module, backward = untrained
    optimizer = remote.Optimizer(module)
    optimizer.step()
    for _ in range(3):
        backward(IDS)
    del optimizer
    backward(IDS)
    with pytest.warns(UserWarning, match="is not being trained"):
        backward(IDS)


@pytest.mark.parametrize("told", [None, False, True])
def test_a_frozen_parent_is_warned_of_unless_the_module_was_told(client, told):
    tower = Pair(client).moved
    optimizer = remote.Optimizer(nn.ModuleList([tower, nn.Linear(1, 1)]))
    tower[1].bias.requires_grad_(False)
    optimizer.step()
    tower.requires_grad_(False)
    if told is None:
        with pytest.warns(UserWarning, match=r"Sequential is frozen, but the Embedding on table"):
            optimizer.step()
    else:
        tower[0].requires_grad_(told)
    optimizer.step()


def test_a_cast_is_warned_of_and_a_move_is_not(client):
    model = Pair(client).moved.cpu().float().share_memory()
    with pytest.warns(UserWarning, match='casting a model to float16 does not reach table "items"'):
        model.half()


def test_a_copy_of_a_table_that_trains_is_warned_of(client):
    copy.deepcopy(remote.Embedding(new_table(client, "frozen", optimizer=None)))
    with pytest.warns(UserWarning, match='shares table "items" with the original'):
        copy.deepcopy(Pair(client).moved)


def test_weight_is_neither_read_nor_tied(client):
    pair = Pair(client)
    assert not hasattr(pair.moved[0], "weight")
    with pytest.raises(AttributeError, match=r"table\.read"):
        nn.init.normal_(pair.moved[0].weight)
    with pytest.raises(embank.InvalidArgument, match="tied"):
        pair.moved[0].weight = pair.plain[0].weight


def test_the_plain_models_state_dict_points_to_convert_and_from_torch(client):
    pair = Pair(client)
    saved, way_out = pair.plain.state_dict(), r"0\.weight.*from_torch.*embank\.torch\.convert"
    with pytest.warns(UserWarning, match=way_out), pytest.raises(RuntimeError, match=way_out):
        pair.moved.load_state_dict(saved)
    with pytest.warns(UserWarning, match=way_out):
        assert pair.moved.load_state_dict(saved, strict=False).unexpected_keys == ["0.weight"]


@pytest.mark.parametrize(
    ("kind", "plain"), [(remote.Embedding, nn.Embedding), (remote.EmbeddingBag, nn.EmbeddingBag)]
)
def test_weights_that_from_torch_ignores_are_warned_of(client, kind, plain):
    def move(module, name, **options):
        return kind.from_torch(module, client, name, optimizer=PLAIN, **options).table

    first, other = plain(ROWS, DIM), plain(ROWS, DIM)
    for module in (first, other):  # Ranks of one run start from different weights.
        move(module, "shared", update=embank.Sync(2))
    for _ in range(2):
        table = move(first, "items")
    with pytest.warns(UserWarning, match="holds other weights.*namespace"):
        move(other, "items")
    table.push([0], np.ones((1, DIM)))
    trained = rows_of(table)
    with pytest.warns(UserWarning, match="has been trained.*namespace") as caught:
        move(first, "items")
    assert caught[0].filename == __file__
    assert_close(rows_of(table), trained)
