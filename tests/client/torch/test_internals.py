"""The private names of PyTorch that embank uses."""

import runpy

import pytest
import torch

from embank.torch import internals


@pytest.mark.filterwarnings("error")
def test_this_pytorch_has_them_all():
    assert runpy.run_path(internals.__file__)["backward_pass"]() == -1


def test_one_that_is_gone_costs_only_its_guard(monkeypatch):
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    with pytest.warns(UserWarning, match="cannot notice a lookup within torch.func"):
        assert runpy.run_path(internals.__file__)["is_transforming"]() is False
