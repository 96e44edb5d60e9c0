import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
from embank.torch import convert
from tests.client.torch.conversion.towers import (
    LR,
    SGD,
    Towers,
    assert_same,
    batches,
    state_of,
    train,
    twins,
)

ADAGRAD = embank.optim.Adagrad(lr=LR)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_loads_into_the_plain_model_and_back(assign, client):
    plain, converted = twins(client)
    assert list(converted.state_dict()) == list(plain.state_dict())
    train(converted)
    plain.load_state_dict(through_a_file(converted.state_dict()))
    assert_close(converted(batches()[0]), plain(batches()[0]))
    other = Towers()
    converted.load_state_dict(state_of(other), assign=assign)
    train(other)
    train(converted)
    assert_same(converted, other)


def test_a_state_dict_that_does_not_suit_is_reported_as_pytorch_does(client):
    plain, converted = twins(client)
    state = state_of(plain)
    del state["users.weight"]
    result = converted.load_state_dict(state | {"items.more": torch.ones(1)}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["users.weight"], ["items.more"])
    for wrong, message in (torch.ones(41, 4), "mismatch"), (torch.ones(40, 4) / 0, "not finite"):
        with pytest.raises(RuntimeError, match=message):
            converted.load_state_dict({"items.weight": wrong}, strict=False)
    assert_same(converted, plain)


@pytest.mark.parametrize(
    ("rule", "kind"),
    [
        (embank.optim.Adam(lr=LR), torch.optim.AdamW),
        (embank.optim.SoftRprop(rowwise=True), torch.optim.NAdam),
        (SGD, torch.optim.Adagrad),
    ],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(rule, kind, client):
    _, model = twins(client, optimizer=rule)
    optimizer = train(model, kind(model.parameters(), lr=0.01))
    saved = through_a_file((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer)

    _, resumed = twins(client, Towers(), optimizer=rule, name="resumed")
    optimizer = kind(resumed.parameters(), lr=0.01)
    resumed.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))  # Before any step.
    train(resumed, optimizer)
    assert_same(resumed, model, rtol=0, atol=0)


def test_going_back_to_before_the_first_step_resets_the_slots(client):
    _, model = twins(client, optimizer=ADAGRAD)
    optimizer = torch.optim.Adam(model.parameters())
    start = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer)
    expected = state_of(model)
    model.load_state_dict(start[0])
    optimizer.load_state_dict(start[1])
    train(model, optimizer)
    assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_a_new_optimizer_on_reloaded_rows_starts_again(client):
    models = twins(client, optimizer=ADAGRAD)
    start = state_of(models[0])
    for model in models:
        for _ in range(2):
            model.load_state_dict(start)
            train(model, torch.optim.Adagrad(model.parameters(), lr=LR))
    assert_same(*models)


def test_a_state_dict_may_be_changed_in_place_and_loaded(client):
    models = twins(client)
    for model in models:
        state = model.state_dict()
        state["items.weight"].mul_(2)
        model.load_state_dict(state)
        train(model)
    assert_same(*models)


def test_a_plain_run_goes_on_converted_with_its_optimizer_state(client):
    plain = Towers()
    own = train(plain, torch.optim.Adagrad(plain.parameters(), lr=LR))
    _, converted = twins(client, plain, optimizer=ADAGRAD)
    optimizer = torch.optim.Adagrad(converted.parameters(), lr=LR)
    optimizer.load_state_dict(through_a_file(own.state_dict()))
    _, unlike = twins(client, plain, optimizer=embank.optim.Adam(), name="unlike")
    another = torch.optim.Adagrad(unlike.parameters(), lr=LR)
    another.load_state_dict(through_a_file(own.state_dict()))

    train(plain, own)
    train(converted, optimizer)
    assert_same(converted, plain)
    with pytest.warns(UserWarning, match="state of Adagrad.*is not used"):
        train(unlike, another)


def test_slots_of_another_rule_are_refused(client):
    _, model = twins(client, optimizer=ADAGRAD)
    saved = train(model).state_dict()
    plain, other = twins(client, optimizer=embank.optim.Adam(), name="other")
    optimizer = torch.optim.SGD(other.parameters(), lr=LR)
    optimizer.load_state_dict(saved)
    with pytest.raises(embank.InvalidArgument, match="optimizer that it was saved with"):
        train(other, optimizer)
    assert_same(other, plain)


def test_an_existing_table_is_kept_or_overwritten(client):
    _, first = twins(client, optimizer=ADAGRAD)
    train(first)
    _, kept = twins(client, Towers(), optimizer=ADAGRAD, if_exists="keep")
    assert_close(kept.items.state_dict(), first.items.state_dict())
    plain, fresh = twins(client, Towers(), if_exists="overwrite")
    train(plain)
    train(fresh)
    assert_same(fresh, plain)


def large(client, **options):
    model = nn.Sequential(nn.EmbeddingBag(100_000, 2, device="meta"), nn.Linear(2, 1))
    with pytest.warns(UserWarning, match="800,000 bytes.*client.save"):
        return convert(model, client, optimizer=ADAGRAD, state_dict_limit=1000, **options)


def test_a_reference_follows_its_table_to_a_new_name(client):
    model = large(client)
    train(model)
    saved = through_a_file(model.state_dict())
    client.rename_table("model/0", "served/0")
    served = large(client, name="served", if_exists="keep")
    served.load_state_dict(saved)
    train(served)
    with pytest.raises(RuntimeError, match="is a reference"):
        served.load_state_dict(saved)


def test_a_reference_is_checked_when_it_is_loaded(client, tmp_path):
    model = large(client)
    optimizer = train(model)
    client.save(tmp_path / "older")
    optimizer.zero_grad()
    model(torch.tensor([[54_321]])).sum().backward()
    optimizer.step()
    client.save(tmp_path / "beside")
    saved = through_a_file(model.state_dict())
    assert saved["0.weight"].nbytes < 10_000
    model.load_state_dict(saved)

    def check_refused(model):
        with pytest.raises(RuntimeError, match=r"is a reference.*client.load"):
            model.load_state_dict(saved)

    model[0].table.push([77_777], [[1, 1]])
    check_refused(model)
    client.load(tmp_path / "older")  # It differs in one row of 100,000.
    check_refused(model)
    model = large(client, if_exists="overwrite")
    check_refused(model)
    client.load(tmp_path / "beside")
    model.load_state_dict(saved)
    train(model)
    check_refused(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Sequential(nn.EmbeddingBag(100_000, 2), nn.Linear(2, 1)).load_state_dict(saved)
