"""A PyTorch loop goes on through a move, and ends as the plain model does."""

import copy

import pytest

import embank
from tests.harness.moves import move

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("moment", ["before the lookup", "before the push"])
def test_a_converted_model_with_a_schedule_matches_the_plain_one(start, moment):
    from embank.torch import convert

    def train(model, on_step):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        random = torch.Generator().manual_seed(0)
        for step in range(6):
            on_step(step, "before the lookup")
            optimizer.zero_grad()
            model(torch.randint(50, (8, 3), generator=random)).square().mean().backward()
            on_step(step, "before the push")
            optimizer.step()
            schedule.step()

    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.EmbeddingBag(50, 4), torch.nn.Linear(4, 1))
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        moved = convert(copy.deepcopy(plain), client, optimizer=embank.optim.SGD(0.5))
        train(moved, lambda *now: now == (3, moment) and move(old, new))
        train(plain, lambda *_: None)
        torch.testing.assert_close(moved.state_dict(), plain.state_dict())
        assert len(client.table(client.tables()[0]).info().rows_per_shard) == 3
