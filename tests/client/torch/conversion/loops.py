"""Training loops as people write them, by name. Each takes a model and its batches."""

import functools
import math

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from tests.client.torch.conversion.towers import LR, loss_of

LOOPS = {}


def loop(**variants):
    """Registers a loop, once for each variant's arguments. What it yields is compared too."""

    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            LOOPS[f"{function.__name__} {name}".strip()] = functools.partial(function, *arguments)
        return function

    return register


def steps(model, optimizer, data, after_backward=lambda: None):
    for ids in data:
        optimizer.zero_grad()
        loss = loss_of(model, ids)
        loss.backward()
        yield loss.detach(), after_backward()
        optimizer.step()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), lr=LR, **options)


@loop(plain=({},), foreach=({"foreach": True},), maximize=({"maximize": True},))
def simple(options, model, data):
    yield from steps(model, sgd(model, **options), data)


@loop(few=(3,), more_than_are_kept_apart=(70,))
def accumulation(passes, model, data):
    optimizer = sgd(model)
    for _ in range(2):
        for number in range(passes):
            (loss_of(model, data[number % len(data)]) / passes).backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 100)
        optimizer.step()
        model.zero_grad(set_to_none=False)


@loop()
def no_zero_grad(model, data):
    optimizer = sgd(model)
    for ids in data:
        loss_of(model, ids).backward()
        optimizer.step()
        yield model.items(ids).detach()


@loop(two=(2, None), foreach=(2, True), one=(1, None), largest=(math.inf, None))
def clip_norm(order, foreach, model, data):
    def clip():
        return nn.utils.clip_grad_norm_(model.parameters(), 0.05, order, foreach=foreach)

    yield from steps(model, sgd(model), data, clip)


@loop(plain=(None,), foreach=(True,))
def clip_value(foreach, model, data):
    def clip():
        nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=foreach)
        return nn.utils.clip_grad_norm_(model.parameters(), 0.05)

    yield from steps(model, sgd(model), data, clip)


@loop()
def edits_by_hand(model, data):
    def edit():
        for parameter in model.parameters():
            parameter.grad.data.mul_(3)
            parameter.grad /= 2
            parameter.grad = (parameter.grad * 0.5).clamp(-0.02, 0.03)
        grads = [parameter.grad for parameter in model.parameters()]
        flat = torch.cat([grad.flatten() for grad in grads])
        return flat.clone(), [(grad.abs().mean(), grad.isnan().any()) for grad in grads]

    yield from steps(model, sgd(model), data, edit)


@loop()
def hooks_on_parameters(model, data):
    for parameter in model.parameters():
        parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    yield from steps(model, sgd(model), data)


@loop(plain=(False, False), unscaled_to_clip=(True, False), fused=(False, True), both=(True, True))
def scaler_with_an_overflow(clips, fused, model, data):
    optimizer = sgd(model, fused=fused)
    scaler = torch.amp.GradScaler(data[0].device.type, init_scale=1024.0, growth_interval=2)
    for number, ids in enumerate(data):
        optimizer.zero_grad()
        # Only a table's gradient overflows, so only its stand-in can tell the scaler.
        extra = model.items(ids).sum() * (1e38 if number == 2 else 0.01)
        scaler.scale(loss_of(model, ids) + extra).backward()
        if clips:
            scaler.unscale_(optimizer)
            yield nn.utils.clip_grad_norm_(model.parameters(), 0.1).isfinite()
        scaler.step(optimizer)
        scaler.update()
        yield scaler.get_scale()


@loop(
    linear=(lambda o: lr_scheduler.LambdaLR(o, lambda step: min(step / 4, 1)),),
    cosine=(lambda o: lr_scheduler.CosineAnnealingLR(o, 6),),
    one_cycle=(lambda o: lr_scheduler.OneCycleLR(o, LR, total_steps=9, cycle_momentum=False),),
)
def warm_up(make_scheduler, model, data):
    optimizer = sgd(model)
    scheduler = make_scheduler(optimizer)
    for ids in data:
        yield from steps(model, optimizer, [ids])
        scheduler.step()


@loop()
def lr_lowered_by_hand(model, data):
    optimizer = sgd(model)
    for ids in data:
        yield from steps(model, optimizer, [ids])
        optimizer.param_groups[0]["lr"] *= 0.5


@loop()
def groups_by_name(model, data):
    named = dict(model.named_parameters())
    dense = [named.pop("head.weight"), named.pop("head.bias")]
    tables = [named["users.weight"], named["tags.weight"]]  # The items are in no group.
    optimizer = torch.optim.SGD([{"params": dense, "lr": 0.3}, {"params": tables, "lr": LR}])
    yield from steps(model, optimizer, data)


@loop()
def freezing(model, data):
    optimizer = sgd(model)
    model.items.requires_grad_(False)
    yield from steps(model, optimizer, data[:2])
    model.requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in ("items.weight", "head.bias")
    yield from steps(model, optimizer, data[2:])


@loop()
def compiled(model, data):
    torch.compiler.reset()
    yield from steps(torch.compile(model, backend="aot_eager"), sgd(model), data)


@loop()
def compiled_with_parameters(model, data):
    def forward(ids):
        return model(ids.to(next(model.parameters()).device))  # As the models of transformers do.

    torch.compiler.reset()
    loss_of(model, data[0]).backward()
    loss_of(torch.compile(forward, backend="aot_eager"), data[1]).backward()
    yield sgd(model).step()


@loop()
def compiled_step(model, data):
    @torch.compile(backend="aot_eager")
    def step(ids):
        optimizer.zero_grad()
        loss_of(model, ids).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        return norm

    torch.compiler.reset()
    optimizer = sgd(model)
    yield from map(step, data[:3])


@loop(reentrant=(True,), plain=(False,))
def activation_checkpointing(reentrant, model, data):
    def recomputed(ids):
        one = torch.ones((), device=ids.device, requires_grad=True)
        inner = checkpoint(lambda one, ids: model(ids) * one, one, ids, use_reentrant=reentrant)
        return inner + model(ids.flip(1))

    yield from steps(recomputed, sgd(model), data)


@loop()
def closure(model, data):
    optimizer = sgd(model)
    for ids in data:

        def evaluate(ids=ids):
            optimizer.zero_grad()
            loss_of(model, ids).backward()
            return nn.utils.clip_grad_norm_(model.parameters(), 0.05)

        yield optimizer.step(evaluate)


@loop()
def one_optimizer_within_another(model, data):
    class Outer(torch.optim.Optimizer):
        def step(self, closure=None):
            return inner.step(closure)

    inner = sgd(model)
    yield from steps(model, Outer(model.parameters(), {"lr": LR}), data)


@loop()
def clipping_in_a_hook_of_the_optimizer(model, data):
    def clip(optimizer, args, kwargs):
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)

    optimizer = sgd(model)
    yield from steps(model, optimizer, data[:1])
    optimizer.register_step_pre_hook(clip)
    yield from steps(model, optimizer, data)


@loop(subclass=(False, False), wrapper=(True, False), closure=(False, True))
def a_step_that_clips_and_skips(wraps, has_closure, model, data):
    class Every2(torch.optim.SGD):
        calls = 0

        def step(self, closure=None):
            self.calls += 1
            if self.calls % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                if wraps:
                    inner.step(closure)
                else:
                    super().step(closure)
                self.zero_grad()

    def closure():
        loss_of(model, data[0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.04)

    inner, optimizer = sgd(model), Every2(model.parameters(), lr=LR)
    for ids in data:
        loss_of(model, ids).backward()
        yield optimizer.step(closure if has_closure else None)


@loop()
def gradients_taken_by_autograd_grad(model, data):
    optimizer, parameters = sgd(model), list(model.parameters())
    for ids in data:
        loss = loss_of(model, ids)
        torch.autograd.grad(loss * 100, parameters, retain_graph=True)  # This one is not kept.
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = grad
            yield grad.norm()
        optimizer.step()


@loop()
def backward_to_some_parameters(model, data):
    optimizer = sgd(model)
    for ids in data:
        optimizer.zero_grad()
        loss_of(model, ids).backward(inputs=list(model.items.parameters()))
        yield [parameter.grad is None for parameter in model.parameters()]
        optimizer.step()


@loop()
def a_backward_pass_that_fails(model, data):
    def fail(grad):
        raise MemoryError

    optimizer = sgd(model)
    for ids in data:
        first = model.users(ids)
        first.register_hook(fail)
        with pytest.raises(MemoryError):
            (first.sum() + model.users(ids).sum()).backward()
        yield from steps(model, optimizer, [ids])


@loop()
def autocast(model, data):
    def cast(ids):
        with torch.autocast(ids.device.type, torch.bfloat16):
            return model(ids)

    yield from steps(cast, sgd(model), data[:2])
