"""`embank.torch.Rprop` against `torch.optim.Rprop`."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close

import embank
import embank.torch as remote
from embank.torch.arrays import kernels_on
from embank_kernels import backends


def parameters(dtype, where):
    torch.manual_seed(0)
    values = [torch.randn(shape, dtype=dtype, device=where) for shape in [(), (0,), (5, 7), (33,)]]
    return [torch.nn.Parameter(value.t()) for value in values]


def run(optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in optimizer.param_groups[0]["params"]:
            grad = torch.randn(weight.shape, dtype=weight.dtype, device=weight.device)
            weight.grad = None if torch.rand(()) < 0.1 else grad * (grad.abs() > 0.2)
        optimizer.step()


def assert_equal(ours, theirs):
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    both = [(o.param_groups[0]["params"], o.state_dict()["state"]) for o in (ours, theirs)]
    assert_close(*both, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.float16, torch.bfloat16]
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.3, "etas": (0.3, 1.7), "step_sizes": (0.01, 0.5), "maximize": True},
        {"step_sizes": (0, float("inf")), "foreach": False},
    ],
)
def test_it_is_bit_equal_to_pytorch(where, dtype, options):
    both = [kind(parameters(dtype, where), **options) for kind in (remote.Rprop, torch.optim.Rprop)]
    for optimizer in both:
        run(optimizer, range(30))
    assert_equal(*both)


@pytest.mark.parametrize("order", [1, -1], ids=["to pytorch", "from pytorch"])
def test_each_goes_on_from_the_state_dict_of_the_other(where, order):
    saver, loader = [remote.Rprop, torch.optim.Rprop][::order]
    first = saver(parameters(torch.float32, where), lr=0.2, etas=(0.4, 1.5))
    run(first, range(10))
    second = loader(copy.deepcopy(first.param_groups[0]["params"]))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        run(optimizer, range(10, 20))
    assert_equal(first, second)


def test_a_step_runs_the_closure_and_hooks_once_and_outdates_saved_tensors(where):
    weight = torch.ones(3, device=where, requires_grad=True)
    optimizer = remote.Rprop([weight], lr=0.5)
    calls = []
    stale = weight.square().sum()
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    assert optimizer.step(lambda: weight.sum().backward() or 7) == 7
    assert (calls, weight.tolist()) == (["hook"], [0.5] * 3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize("options", [{"lr": -1}, {"etas": (1, 2)}, {"step_sizes": (2, 1)}])
def test_bad_hyperparameters_are_refused(options):
    with pytest.raises(embank.InvalidArgument, match=next(iter(options))):
        remote.Rprop([torch.zeros(1)], **options)


def test_without_cupy_a_gpu_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(backends, "_cuda", backends._cuda.__wrapped__)
    with (
        pytest.raises(embank.Unavailable, match=r"pip install 'embank\[cuda\]'"),
        kernels_on(torch.device("cuda:0")),
    ):
        pass
