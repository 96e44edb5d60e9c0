"""Clipping, and other edits of the gradients in `param_groups`, against PyTorch."""

import math
import warnings

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

import embank
import embank.torch as remote
from embank.changes.arithmetic import norms_of
from tests.client.torch.pairs import IDS, Pair
from tests.client.torch.profiling import calls_of
from tests.client.torch.tables import ROWS, updates
from tests.client.torch.twins import Twins


def parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def on_both(twins, edit):
    assert_close(edit(parameters(twins.ours)), edit(parameters(twins.theirs)))


def mixed_backward(twins):
    """A batch of all the tables, and a gradient of one by itself."""
    twins.backward(twins.batch(), 10.0)
    ids = torch.arange(ROWS, device=twins.where)
    remote.Embedding(twins.tables["films"])(ids).square().sum().backward()
    twins.weights["films"].square().sum().backward()


CLIPS = {
    "norm": lambda own: clip_grad_norm_(own, 1.0),
    "loose norm": lambda own: clip_grad_norm_(own, 1e6),
    "foreach": lambda own: clip_grad_norm_(own, 1.0, foreach=True),
    "1-norm": lambda own: clip_grad_norm_(own, 1.0, 1),
    "largest element": lambda own: clip_grad_norm_(own, 1.0, math.inf),
    "each by itself": lambda own: [clip_grad_norm_(each, 0.5) for each in own],
    "value": lambda own: clip_grad_value_(own, 0.5),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_gives_pytorchs_norm_and_step(client, where, clip):
    twins = Twins(client, where, "SGD")
    for passes in (1, 2):
        for _ in range(passes):  # A later pass is not scaled by an earlier clip.
            mixed_backward(twins)
            on_both(twins, CLIPS[clip])
            on_both(twins, lambda own: [each.grad.norm() for each in own])
        twins.step()


def test_tables_and_dense_layers_are_clipped_by_one_norm(client):
    pair = Pair(client)

    def backward(model):
        (100 * model(IDS).sum()).backward()
        tables = parameters(pair.ours) if model is pair.moved else []
        return clip_grad_norm_([*model.parameters(), *tables], 1.0)

    pair.assert_trains_alike(backward)


def test_unscaling_and_then_clipping_follows_pytorch(client):
    pair = Pair(client)
    for model, optimizer in [(pair.moved, pair.ours), (pair.plain, pair.theirs)]:
        scaler, norms = torch.amp.GradScaler("cpu", init_scale=64.0), []
        for factor in (100.0, math.inf, 100.0):
            scaler.scale(model(IDS).sum() * factor).backward()
            scaler.unscale_(optimizer)
            norms.append(clip_grad_norm_(parameters(optimizer), 1.0).isfinite().item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (norms, scaler.get_scale()) == ([True, False, True], 32.0)
    pair.step()
    assert updates(pair.table) == 2


def test_a_gradient_is_zeroed_but_not_replaced_or_added_to(client, where):
    twins = Twins(client, where, "SGD")
    mixed_backward(twins)
    users, films, _ = parameters(twins.ours)
    for edit in [
        lambda: users.grad.add_(1),
        lambda: setattr(users, "grad", torch.ones(1)),
        lambda: setattr(users, "grad", films.grad),
    ]:
        with pytest.raises(embank.InvalidArgument, match='table "users"'):
            edit()
    films.grad.zero_()
    twins.weights["films"].grad.zero_()
    twins.step()


def test_norms_are_computed_only_when_asked_for_and_in_one_pass(client, where):
    twins = Twins(client, where)
    assert not calls_of(lambda: (twins.backward(twins.batch()), twins.step()), norms_of)
    twins.backward(twins.batch())
    assert len(calls_of(lambda: clip_grad_norm_(parameters(twins.ours), 1.0), norms_of)) == 1


@pytest.mark.parametrize("clip", ["norm", "value"])
def test_a_clip_of_only_this_ranks_gradient_is_warned_of_once(client, clip):
    pair = Pair(client, update=embank.Sync(2))
    pair.moved(IDS).sum().backward()
    with pytest.warns(UserWarning, match="only this rank's gradient.*of the 2 ranks"):
        CLIPS[clip](parameters(pair.ours))
    with warnings.catch_warnings(action="error"):
        CLIPS[clip](parameters(pair.ours))
