"""What cannot reach a table raises, names the way out, and changes nothing."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import embank
from embank import AlreadyExists, InvalidArgument
from embank.torch import convert
from tests.client.torch.conversion.towers import (
    LR,
    SGD,
    Towers,
    assert_same,
    batches,
    loss_of,
    state_of,
    train,
    twins,
)


class Scaled(nn.Embedding):
    def forward(self, input):
        return 2 * super().forward(input)


def tie(model):
    model.output = nn.Linear(3, 20)
    model.output.weight = model.tags.weight


def tie_memory(model):
    model.register_buffer("part", model.tags.weight.detach()[5:].T)


def set_nan(model):
    model.tags.weight.data[3, 1] = torch.nan


MODELS = {
    "tied": (tie, "tied to 'output.weight'.*include"),
    "memory": (tie_memory, "tied to 'part'"),
    "subclass": (lambda m: m.add_module("more", Scaled(3, 2)), "'more' is a Scaled.*include"),
    "max_norm": (lambda m: setattr(m.tags, "max_norm", 1.0), "max_norm=1.0"),
    "frequency": (
        lambda m: setattr(m.users, "scale_grad_by_freq", True),
        "scale_grad_by_freq=True",
    ),
    "parametrized": (lambda m: parametrizations.weight_norm(m.tags), "code of its own"),
    "pruned": (lambda m: prune.identity(m.tags, "weight"), "pruning"),
    "hook": (lambda m: m.tags.weight.register_hook(lambda grad: grad / 2), "has a hook"),
    "wrapped": (lambda m: m.add_module("more", nn.DataParallel(nn.Linear(1, 1))), "convert first"),
    "nan": (set_nan, "'tags'.*not finite"),
}
ARGUMENTS = {
    "include": ({"include": ["items", "head"]}, "include has 'head'.*'users', 'items', 'tags'"),
    "nothing": ({"include": []}, "include is empty"),
    "lacks": ({"optimizer": {"users": SGD, "items": SGD}}, "optimizer lacks 'tags'"),
    "unknown": ({"optimizer": {"user": SGD}}, "optimizer names 'user'"),
    "frozen": ({"optimizer": None}, "requires a gradient"),
    "torch": ({"optimizer": torch.optim.SGD}, "optimizer"),
    "if_exists": ({"if_exists": "replace"}, '"keep"'),
    "option": ({"table_options": {"dim": 3}}, "has 'dim'"),
    "rows": ({"table_options": {"rows": 30}}, "'items'.*must be 40"),
    "evicting": ({"table_options": {"rows": None, "max_rows": 5}}, "meta"),
    "name": ({"name": "two words"}, "name"),
    "reference": ({"reference_lr": 0}, "reference_lr"),
    "update": ({"update": "sync"}, "update"),
}


@pytest.mark.parametrize("name", [*MODELS, *ARGUMENTS])
def test_convert_refuses_before_it_changes_anything(name, client):
    model, arguments = Towers(), {"optimizer": SGD}
    if name in MODELS:
        change, message = MODELS[name]
        change(model)
    else:
        given, message = ARGUMENTS[name]
        arguments |= given
    with pytest.raises(InvalidArgument, match=message):
        convert(model, client, **arguments)
    assert client.tables() == []
    assert type(model.users) is nn.Embedding
    train(model)


def test_a_module_that_cannot_be_converted_can_be_left_out(client):
    model = Towers()
    tie(model)
    plain, converted = twins(client, model, include=["users", "items"])
    assert client.tables() == ["model/items", "model/users"]
    train(plain)
    train(converted)
    assert_same(converted, plain)


def test_a_taken_name_is_found_before_any_table_is_made(client):
    client.create_table("model/tags", rows=20, dim=3, optimizer=embank.optim.Adam())
    with pytest.raises(AlreadyExists, match=r'if_exists="keep".*namespace'):
        twins(client)
    with pytest.raises(AlreadyExists, match=r"cannot be kept.*overwrite"):
        twins(client, if_exists="keep")
    assert client.tables() == ["model/tags"]


def test_tables_are_dropped_again_if_a_later_one_does_not_fit(client):
    model = nn.Sequential(nn.Embedding(3, 2), nn.Embedding(2**40, 64, device="meta"))
    with pytest.raises(embank.ResourceExhausted), pytest.warns(UserWarning, match="reference"):
        convert(model, client, optimizer=SGD)
    assert client.tables() == []
    assert model[0].weight.shape == (3, 2)


def test_an_optimizer_from_before_is_refused(client):
    model = Towers()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=LR), state_of(model)
    convert(model, client, optimizer=SGD)
    with pytest.raises(InvalidArgument, match="make the optimizer after convert"):
        train(model, optimizer)
    assert_close(model.state_dict(), before)


def test_a_tie_outside_the_converted_part_is_refused(client):
    model = Towers()
    tie(model)
    convert(model.tags, client, optimizer=SGD)
    with pytest.raises(InvalidArgument, match="tied to something outside"):
        model.output(torch.ones(3)).sum().backward()


def stand_in(model):
    return next(model.items.parameters())


def add_noise(model, optimizer):
    stand_in(model).grad.add_(torch.randn_like(stand_in(model)))


def update_by_hand(model, optimizer):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= LR * parameter.grad


def assign_another(model, optimizer):
    stand_in(model).grad = next(model.users.parameters()).grad


def penalize(model, optimizer):
    sum(parameter.square().sum() for parameter in model.items.parameters()).backward()


def initialize(model, optimizer):
    model.apply(lambda m: nn.init.normal_(m.weight) if isinstance(m, nn.Embedding) else None)


def search(model, optimizer):
    torch.optim.LBFGS(model.parameters()).step(lambda: loss_of(model, batches()[0]))


def differentiate_twice(model, optimizer):
    torch.autograd.grad(loss_of(model, batches()[0]), list(model.parameters()), create_graph=True)


def call_functionally(model, optimizer):
    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.func.functional_call(model, parameters, batches()[0])


MISUSES = {
    "noise": (add_noise, "add_ with the gradient.*rule"),
    "mask": (lambda m, o: stand_in(m).grad.__setitem__(3, 0), "cannot be carried"),
    "view": (lambda m, o: stand_in(m).grad[3].zero_(), "cannot be carried"),
    "floor": (lambda m, o: stand_in(m).grad.clamp_(min=0.1), "clamped around 0"),
    "assigned": (lambda m, o: setattr(stand_in(m), "grad", torch.ones(2)), "assigned to .grad"),
    "another": (assign_another, "assigned to .grad"),
    "by hand": (update_by_hand, "optimizer.step"),
    "penalty": (penalize, "weight_decay"),
    "normal": (lambda m, o: nn.init.normal_(stand_in(m)), "was changed.*load_state_dict"),
    "decay": (lambda m, o: stand_in(m).data.mul_(0.9999), "was changed"),
    "clamp": (lambda m, o: stand_in(m).data.clamp_(-5, 5), "was changed"),
    "positive": (lambda m, o: stand_in(m).data.relu_(), "was changed"),
    "matrices": (
        lambda m, o: [nn.init.eye_(p) for p in m.items.parameters() if p.dim() > 1],
        "was changed",
    ),
    "state dict": (lambda m, o: m.state_dict()["tags.weight"].zero_(), "load_state_dict"),
    "weight": (lambda m, o: m.items.weight, "no .weight.*module.table"),
    "new weight": (lambda m, o: setattr(m.items, "weight", m.head.weight), "no .weight"),
    "apply": (initialize, "no .weight"),
    "reset": (lambda m, o: m.items.reset_parameters(), "before convert"),
    "max_norm": (lambda m, o: (setattr(m.items, "max_norm", 1), m(batches()[0])), "max_norm"),
    "LBFGS": (search, "LBFGS.*another optimizer"),
    "deepcopy": (lambda m, o: copy.deepcopy(m), "cannot be copied.*state_dict"),
    "copied optimizer": (lambda m, o: copy.deepcopy(o), "cannot be copied"),
    "pickle": (lambda m, o: pickle.dumps(m), "cannot be copied"),
    "save": (lambda m, o: torch.save(m, io.BytesIO()), "cannot be copied"),
    "double": (lambda m, o: m.double(), "before convert"),
    "twice": (differentiate_twice, "create_graph"),
    "functional": (call_functionally, "was replaced"),
    "trace": (lambda m, o: torch.jit.trace(m, batches()[0]), "state_dict"),
    "script": (lambda m, o: torch.jit.script(m.items), "state_dict"),
    "export": (lambda m, o: torch.export.export(m, (batches()[0],), strict=False), "state_dict"),
    "again": (lambda m, o: convert(m, m.client, optimizer=SGD), "not yet converted"),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", MISUSES)
def test_what_cannot_be_carried_to_a_table_is_refused(name, client):
    if name in ("trace", "script") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    misuse, message = MISUSES[name]
    plain, model = twins(client)
    model.client, optimizer = client, torch.optim.SGD(model.parameters(), lr=LR)
    loss_of(model, batches()[0]).backward()
    with pytest.raises(InvalidArgument, match=message):  # noqa: PT012
        misuse(model, optimizer)
        optimizer.step()
    model.items.max_norm = None
    assert_same(model, plain)


def test_putting_back_earlier_parameters_is_refused(client):
    _, model = twins(client)
    best = [parameter.detach().clone() for parameter in model.parameters()]
    train(model, count=1)
    for parameter, kept in zip(model.parameters(), best, strict=True):
        parameter.data.copy_(kept)
    with pytest.raises(InvalidArgument, match="was changed"):
        model(batches()[0])


@pytest.mark.parametrize("share", [1, 0.5])
def test_taking_parameters_from_another_converted_model_is_refused(share, client):
    (_, model), (_, target) = twins(client), twins(client, Towers(), name="target")
    for parameter, own in zip(model.parameters(), target.parameters(), strict=True):
        own.data.lerp_(parameter.data, share)
    with pytest.raises(InvalidArgument, match="was changed"):
        target(batches()[0])


@pytest.mark.parametrize("dim", [2, 65])
def test_a_stand_in_does_not_broadcast_into_a_plain_weight(dim, client):
    plain, model = twins(client, nn.Embedding(5, dim))
    with pytest.raises(RuntimeError, match="size"):
        plain.weight.data.lerp_(next(model.parameters()).data, 0.5)


@pytest.mark.parametrize("update", [None, embank.Sync(2)])
def test_a_model_whose_tables_were_overwritten_is_refused(update, cluster, client):
    _, first = twins(client, update=update)
    with embank.connect(cluster.addresses, rank=0) as other:
        twins(other, Towers(), update=update, if_exists="overwrite")
    with pytest.raises(embank.Error, match=r"dropped|overwritten"):
        first(batches()[0])


def test_a_gradient_that_is_not_finite_changes_no_layer(client):
    plain, model = twins(client)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    (loss_of(model, batches()[0]) * torch.inf).backward()
    with pytest.raises(InvalidArgument, match="finite"):
        optimizer.step()
    train(plain)
    train(model, optimizer)
    assert_same(model, plain)


def test_one_trainer_does_not_wait_on_the_sync_tables_of_an_earlier_run(client):
    twins(client, update=embank.Sync(2))
    plain, model = twins(client, if_exists="keep")
    assert_close(model(batches()[0]), plain(batches()[0]))
    with pytest.raises(InvalidArgument, match=r"update=embank.Async\(\)"):
        train(model)
