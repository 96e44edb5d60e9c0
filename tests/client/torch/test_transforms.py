"""Tracers and transforms give what they give with PyTorch's modules, or refuse and say why."""

import io
import threading

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import embank
import embank.torch as remote
from tests.client.torch.pairs import IDS, Pair
from tests.client.torch.tables import DIM, ROWS, new_table

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


class Collected(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.bags = remote.EmbeddingBagCollection({"a": table})

    def forward(self, ids):
        return self.bags.concatenated({"a": ids})


class Positions(nn.Module):
    """Its ids are no input, so a tracer would not notice the lookup."""

    def __init__(self, table):
        super().__init__()
        self.rows = remote.Embedding(table)

    def forward(self, ids):
        return self.rows(IDS).sum(2) * ids


TRACERS = {
    "jit.trace": lambda model: torch.jit.trace(model, IDS),
    "jit.script": lambda model: torch.jit.script(model),
    "onnx": lambda model: torch.onnx.export(model, (IDS,), io.BytesIO(), dynamo=False),
    "export": lambda model: torch.export.export(model, (IDS,)),
    "strict export": lambda model: torch.export.export(model, (IDS,), strict=True),
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(IDS),
    "fullgraph": lambda model: torch.compile(model, backend="eager", fullgraph=True)(IDS),
}


@pytest.mark.parametrize("kind", [remote.Embedding, Collected, Positions])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_with_the_way_out(client, tracer, kind):
    if tracer in ("jit.trace", "jit.script", "onnx") and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    torch.compiler.reset()
    message = r"replace the module by its to_torch\(\)"
    if torch.__version__ < "2.7" and tracer in ("export", "strict export", "fullgraph"):
        message = "disable|skipfiles"  # Its compiler takes no reason to show.
    with pytest.raises(Exception, match=message):
        TRACERS[tracer](nn.Sequential(kind(new_table(client, optimizer=None)), nn.Tanh()))


def test_the_way_out_can_be_exported(client):
    pair = Pair(client)
    pair.moved[0] = pair.moved[0].to_torch()
    assert_close(torch.export.export(pair.moved, (IDS,)).module()(IDS + 4), pair.plain(IDS + 4))


def test_fx_may_keep_the_module_as_a_leaf(client):
    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, path):
            return path == "0" or super().is_leaf_module(module, path)

    Pair(client).assert_trains_alike(
        lambda model: torch.fx.GraphModule(model, Tracer().trace(model))(IDS).sum().backward()
    )


def test_tracing_on_another_thread_refuses_nothing(client):
    pair, results = Pair(client), []

    def traced(x):
        thread = threading.Thread(target=lambda: results.append(pair.moved[0].forward(IDS)))
        thread.start()
        thread.join()
        return x

    torch.fx.symbolic_trace(traced)
    assert_close(results, [pair.plain[0](IDS)])


def test_a_cuda_graph_is_refused(client, monkeypatch):
    embedding = remote.Embedding(new_table(client))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(embank.InvalidArgument, match="capture only the layers after"):
        embedding(IDS)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_whole_compiled_step_trains(client):
    pair = Pair(client)

    @torch.compile(backend="aot_eager")
    def step(ids):
        pair.ours.zero_grad()
        pair.moved(pair.moved[0].prefetch(ids)).square().sum().backward()
        pair.ours.step()

    for ids in (IDS, IDS + 4):
        step(ids)
        pair.plain(ids).square().sum().backward()
        pair.step()


def head_of(model):
    return {"1.weight": model[1].weight.detach()}


def call(model, parameters):
    return func.functional_call(model, parameters, (IDS,))


TRANSFORMS = {
    "vmap": lambda model: func.vmap(model)(IDS),
    "grad": lambda model: func.grad(lambda own: call(model, own).sum())(head_of(model)),
    "jvp": lambda model: func.jvp(lambda own: call(model, own), *[(head_of(model),)] * 2),
    "functionalize": lambda model: func.functionalize(model)(IDS),
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_is_refused_with_the_way_out(client, transform, trains):
    model = Pair(client).moved
    model[0].requires_grad_(trains)
    with pytest.raises(embank.InvalidArgument, match="the rows up outside the transform"):
        TRANSFORMS[transform](model)


def test_vmap_passes_through_a_lookup_that_is_a_constant(client):
    pair, factors = Pair(client), torch.tensor([2.0, 3.0])
    with torch.no_grad():
        got = func.vmap(lambda factor: pair.moved(IDS) * factor)(factors)
        assert_close(got, pair.plain(IDS) * factors[:, None, None, None])


def test_functional_call_takes_other_parameters_but_no_rows(client):
    pair, head = Pair(client), {"1.weight": torch.ones(2, DIM)}
    pair.assert_trains_alike(lambda model: call(model, head).sum().backward())
    with pytest.raises(embank.InvalidArgument, match=r"functional_call.*table\.write"):
        call(pair.moved, {"0.weight": torch.ones(ROWS, DIM)})


def test_tangents_pass_the_other_layers_and_are_refused_as_weights(client):
    pair = Pair(client, nn.EmbeddingBag(ROWS, DIM, mode="sum"))
    bags = remote.EmbeddingBagCollection({"a": pair.table})
    with forward_ad.dual_level():
        head = {"1.weight": forward_ad.make_dual(torch.ones(2, DIM), torch.ones(2, DIM))}
        assert_close(*[forward_ad.unpack_dual(call(m, head)) for m in (pair.moved, pair.plain)])
        weights = forward_ad.make_dual(torch.ones(2, 3), torch.ones(2, 3))
        with pytest.raises(embank.InvalidArgument, match="no forward-mode AD"):
            pair.moved[0](IDS, None, weights)
        with pytest.raises(embank.InvalidArgument, match="no forward-mode AD"):
            bags({"a": (IDS, None, weights)})


def test_batched_gradients_and_meta_ids_are_refused(client):
    bag = remote.EmbeddingBag(new_table(client), mode="sum")
    with pytest.raises(embank.InvalidArgument, match="is_grads_batched"):
        torch.autograd.functional.jacobian(
            lambda weights: bag(IDS, None, weights), torch.ones(2, 3), vectorize=True
        )
    with pytest.raises(embank.InvalidArgument, match="meta device"):
        bag(IDS.to("meta"))
