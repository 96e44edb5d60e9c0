"""Which of an optimizer's dataclass fields are hyperparameters."""

import dataclasses
import re
from typing import Any

from embank_kernels.optim.rule import Hyperparameter, as_hyperparameter

# Annotations may be strings, so they are judged by their words. These may stand beside `float`.
_AROUND_FLOATS = frozenset(
    {"tuple", "Tuple", "list", "List", "Sequence", "None", "Optional", "Union", "int"}
    | {"typing", "collections", "abc"}
)


def hyperparameters_of(optimizer: Any) -> dict[str, Hyperparameter]:
    """The fields that are hyperparameters, with their values as floats or tuples of floats.

    A field counts if its value, its default or its annotation is of floats, so `lr=1` counts as
    `lr=1.0` does. Keyword-only fields come last.
    """
    values: dict[str, Hyperparameter] = {}
    for field in sorted(dataclasses.fields(optimizer), key=lambda field: field.kw_only is True):
        if not field.init:
            continue
        value = getattr(optimizer, field.name)
        annotation = field.type.__name__ if type(field.type) is type else str(field.type)
        if value is None and ("None" in annotation or "Optional" in annotation):
            continue
        if _is_floats(value) or _is_floats(field.default) or _names_floats(annotation):
            like: object = value if isinstance(value, tuple | list) else 0.0
            if _is_floats(field.default) and "..." not in annotation:
                like = field.default
            shape = (0.0,) * len(like) if isinstance(like, tuple | list) else 0.0
            values[field.name] = as_hyperparameter(field.name, value, shape)
    return values


def _names_floats(annotation: str) -> bool:
    """Whether it is `float` or a sequence of floats, optional or not."""
    words = set(re.findall(r"\w+", annotation))
    return "float" in words and words - {"float"} <= _AROUND_FLOATS


def _is_floats(value: object) -> bool:
    items = value if isinstance(value, tuple) else (value,)
    return bool(items) and all(isinstance(item, float) for item in items)
