"""`embank.torch.sparse_softmax` against PyTorch's sparse and dense softmax."""

import pytest
import torch
from torch.testing import assert_close

import embank
import embank.torch as remote

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor", "ignore:Sparse invariant")


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_coo_with_duplicates_and_a_dense_dimension_equals_pytorch(where, dim, log):
    indices = torch.randint(4, (2, 12), device=where)
    values = torch.randn(12, 3, dtype=torch.float64, device=where, requires_grad=True)
    grad = torch.randn(4, 4, 3, dtype=torch.float64, device=where)
    reference = torch.sparse.log_softmax if log else torch.sparse.softmax
    results = []
    for softmax in (remote.SparseSoftmax(dim, log), lambda x: reference(x.coalesce(), dim % 3)):
        y = softmax(torch.sparse_coo_tensor(indices, values, (4, 4, 3))).coalesce()
        results.append((y.detach(), *torch.autograd.grad(y.to_dense(), values, grad)))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("dim", [0, 1])
def test_each_layout_and_type_equals_the_masked_dense_softmax(where, dtype, layout, dim):
    stored = (torch.rand(5, 5, device=where) < 0.4) | torch.eye(5, device=where).bool()
    dense = (torch.randn(5, 5, device=where) * stored).to(dtype)
    grad = torch.randn_like(dense)
    x, wide = dense.to_sparse(layout=layout).requires_grad_(), dense.float().requires_grad_()
    y = remote.sparse_softmax(x, dim)
    expected = wide.masked_fill(~stored, -torch.inf).softmax(dim)
    y.to_dense().backward(grad)
    expected.backward(grad.float())
    assert (y.layout, y.dtype, y.device) == (layout, dtype, x.device)
    margin = {"rtol": 0, "atol": 4 * torch.finfo(dtype).eps}
    assert_close(y.detach().to_dense().float(), expected.detach(), **margin)
    assert_close(x.grad.to_dense().float(), wide.grad, **margin)


def test_a_gradient_comes_back_through_a_sparse_product(where):
    indices = torch.tensor([[0, 0, 1, 2], [0, 2, 1, 0]], device=where)
    values = torch.randn(4, dtype=torch.float64, device=where, requires_grad=True)
    features = torch.randn(3, 2, dtype=torch.float64, device=where)

    def attend(values):
        scores = torch.sparse_coo_tensor(indices, values, (3, 3))
        return torch.sparse.mm(remote.sparse_softmax(scores), features)

    assert torch.autograd.gradcheck(attend, values)


def test_cost_follows_the_entries_and_the_input_is_not_shared(where):
    indices = torch.tensor([[5, 5], [0, 2**30]], device=where)
    x = torch.sparse_coo_tensor(indices, torch.zeros(2, device=where), (2**31, 2**31))
    y = remote.sparse_softmax(x)
    assert y.values().tolist() == [0.5, 0.5]
    y.t_()
    assert x._indices().tolist() == [[5, 5], [0, 2**30]]
    assert remote.sparse_softmax(torch.zeros(2, 2, device=where).to_sparse())._nnz() == 0


def test_bad_input_is_named():
    for x, dim, message in [
        (torch.eye(2), 0, "must be a sparse tensor"),
        (torch.eye(2).long().to_sparse(), 0, "values has type int64"),
        (torch.eye(2).to_sparse(), 2, "axis is 2"),
    ]:
        with pytest.raises(embank.InvalidArgument, match=message):
            remote.sparse_softmax(x, dim)
