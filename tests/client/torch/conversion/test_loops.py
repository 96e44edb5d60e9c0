"""Each loop is run on a plain model and on a converted one. Both must end the same."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import embank
from tests.client.torch.conversion.loops import LOOPS, steps
from tests.client.torch.conversion.towers import LR, assert_same, batches, loss_of, state_of, twins


@pytest.mark.parametrize("name", LOOPS)
def test_a_converted_model_trains_as_the_plain_one(name, client, where):
    if name.startswith("compiled_") and torch.__version__ < "2.7":
        pytest.skip("its compiler cannot be kept from the stand-ins")
    plain, converted = (model.to(where) for model in twins(client))
    data, start = [ids.to(where) for ids in batches()], state_of(plain)
    expected = list(LOOPS[name](plain, data))
    assert_close(list(LOOPS[name](converted, data)), expected)
    assert_same(converted, plain)
    tables = ("users.weight", "items.weight", "tags.weight")
    assert any(not torch.equal(start[key], plain.state_dict()[key]) for key in tables)


def test_tables_follow_their_own_rule_whatever_trains_the_rest(client):
    plain, converted = twins(client, optimizer=embank.optim.Adagrad(lr=0.3))
    dense = torch.optim.AdamW(plain.head.parameters(), lr=0.01, weight_decay=0.5)
    sparse = torch.optim.Adagrad([p for p in plain.parameters() if len(p) > 1], lr=0.3)
    for _ in steps(plain, dense, batches(), sparse.step):
        sparse.zero_grad()
    optimizer = torch.optim.AdamW(converted.parameters(), lr=0.01, weight_decay=0.5)
    list(steps(converted, optimizer, batches()))
    assert_same(converted, plain)


def test_a_step_that_raises_does_not_push_again(client):
    class Failing(torch.optim.SGD):
        fails = True

        def step(self, closure=None):
            if self.fails:
                self.fails = False
                raise MemoryError
            return super().step(closure)

    plain, converted = twins(client)
    for model in (plain, converted):
        optimizer = Failing(model.parameters(), lr=LR)
        loss_of(model, batches()[0]).backward()
        with pytest.raises(MemoryError):
            optimizer.step()
        optimizer.step()
        list(steps(model, optimizer, batches(2)))
    assert_same(converted, plain)


def test_isfinite_of_a_gradient_marks_the_same_elements_as_in_pytorch(client):
    results = []
    for model in twins(client, nn.Embedding(4, 2)):
        (model(torch.tensor([1, 2])) * torch.tensor([torch.nan, 1])).sum().backward()
        (parameter,) = model.parameters()
        results.append(torch.where(parameter.grad.isfinite(), parameter.grad, 0))
    assert_close(*results)
