"""Choosing the modules to convert, and refusing those whose behaviour a table cannot keep."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from embank.torch.conversion.modules import Converted
from embank.torch.weights import Local
from embank_kernels.errors import InvalidArgument

_LEAVE_OUT = "leave it out by convert(..., include=...)"
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")


class Chosen(NamedTuple):
    """A weight, which becomes one table."""

    weight: Tensor
    paths: list[str]  # Of its modules. The first names the table.
    modules: list[Local]


def choose(model: object, include: str | Iterable[str] | None) -> list[Chosen]:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgument(f"model is a {type(model).__name__}, but must be a torch.nn.Module")
    # `torch.compile` puts "_orig_mod" in the paths, which must not change the tables' names.
    modules = {
        ".".join(part for part in path.split(".") if part != "_orig_mod"): module
        for path, module in model.named_modules(remove_duplicate=False)
    }
    _check_unwrapped(modules.values())
    found = {path: module for path, module in modules.items() if isinstance(module, Local)}
    wanted = _included(found, include)
    chosen: dict[int, Chosen] = {}
    for path, module in found.items():
        if module in wanted:
            _check_module(path, module)
            own = chosen.setdefault(id(module.weight), Chosen(module.weight, [], []))
            own.paths.append(path)
            if module not in own.modules:
                own.modules.append(module)
    _check_untied(modules, list(chosen.values()))
    return list(chosen.values())


def named(path: str) -> str:
    return f"the module {path!r}" if path else "the model"


def _included(found: dict[str, Local], include: str | Iterable[str] | None) -> set[Local]:
    left = {path: module for path, module in found.items() if not isinstance(module, Converted)}
    if isinstance(include, str):
        include = [include]
    paths = list(left if include is None else include)
    for path in paths:
        if not isinstance(path, str) or path not in left:
            raise InvalidArgument(
                f"include has {path!r}, but the paths of the model's nn.Embedding and "
                f"nn.EmbeddingBag modules that are not yet converted are {list(left)}"
            )
    if not paths:
        why = "include is empty" if left else "the model has none that is not yet converted"
        raise InvalidArgument(f"there is no nn.Embedding or nn.EmbeddingBag to convert: {why}")
    return {left[path] for path in paths}


def _check_unwrapped(modules: Iterable[torch.nn.Module]) -> None:
    for module in modules:
        if any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__):
            raise InvalidArgument(
                f"the model is wrapped in {type(module).__name__}, which holds the old weights; "
                "convert first, and then wrap it in DistributedDataParallel"
            )


def _check_module(path: str, module: Local) -> None:
    if type(module) not in (torch.nn.Embedding, torch.nn.EmbeddingBag) or "forward" in vars(module):
        raise InvalidArgument(
            f"{named(path)} is a {type(module).__name__} with code of its own, as a subclass has, "
            f"which a table would not run; make it hold a plain module, or {_LEAVE_OUT}"
        )
    if module.max_norm is not None or module.scale_grad_by_freq:
        raise InvalidArgument(
            f"{named(path)} has max_norm={module.max_norm} and scale_grad_by_freq="
            f"{module.scale_grad_by_freq}, but a table has neither; set them to None and False, "
            f"or {_LEAVE_OUT}"
        )
    weight = module.weight
    if type(weight) is not torch.nn.Parameter:
        raise InvalidArgument(
            f"the weight of {named(path)} is a {type(weight).__name__}, as after pruning or "
            f"sharding, but must be a plain parameter; undo that, or {_LEAVE_OUT}"
        )
    hooks = ("_backward_hooks", "_post_accumulate_grad_hooks", "_in_backward_optimizers")
    if any(getattr(weight, kind, None) for kind in hooks):
        raise InvalidArgument(
            f"the weight of {named(path)} has a hook or an optimizer that runs in the backward "
            f"pass, which a table would not run; remove it, or {_LEAVE_OUT}"
        )


def _check_untied(modules: dict[str, torch.nn.Module], chosen: list[Chosen]) -> None:
    """Only chosen modules may have a chosen weight, and no other tensor may share its memory."""
    converted = {module for own in chosen for module in own.modules}
    by_identity = {id(own.weight): own for own in chosen}
    spans = [(_memory_of(own.weight), own) for own in chosen]
    for path, module in modules.items():
        attributes = vars(module).items()
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        for name, tensor in itertools.chain(
            parameters, module.named_buffers("", False), attributes
        ):
            if not isinstance(tensor, Tensor):
                continue
            device, start, stop = _memory_of(tensor)
            tied = [
                own
                for (where, first, last), own in spans
                if where == device and start < last and first < stop and own.weight is not tensor
            ]
            if id(tensor) in by_identity and not (module in converted and name == "weight"):
                tied.append(by_identity[id(tensor)])
            if tied:
                raise InvalidArgument(
                    f"the weight of {named(tied[0].paths[0])} is tied to "
                    f"{'.'.join(filter(None, (path, name)))!r}, which needs all of its rows; untie "
                    f"it, as by tie_word_embeddings=False in transformers, or {_LEAVE_OUT}"
                )


def _memory_of(tensor: Tensor) -> tuple[torch.device, int, int]:
    """Its device, and the addresses that it spans. The span is empty if it has none."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not is_plain or tensor.is_meta or tensor.is_nested or not tensor.numel():
        return tensor.device, 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.device, tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
