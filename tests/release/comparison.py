"""Which differences between two listings of `interface.py` would break a program.

Everything in the release's listing must still be there, with the same description. The exceptions
are changes that leave every valid call as it was: a new optional argument, a required one that
gains a default, and an argument that may now be given both by position and by name.
"""

import ast
import re
from typing import NamedTuple


class _Signature(NamedTuple):
    positional: list[str]
    named: list[str]  # Those that may be given by name, which overlap `positional`.
    defaults: dict[str, str]
    star: bool
    double_star: bool


def breaks(released, today):
    """One message for each promise in the listing `released` that `today` does not keep."""
    messages = []
    for name, old in released.items():
        changes = _changes(old, today[name]) if name in today else ["removed"]
        messages += [f"{name}: {change}" for change in changes]
    for name, new in today.items():
        command = name.rpartition(" ")[0]
        if new == "required" and name not in released and command in released:
            messages.append(f"{name}: new and required")
    return messages


def _changes(old, new):
    if old == new or (old == "required" and new.startswith("default ")):
        return []
    old_call, new_call = (re.fullmatch(r"(\w+)(\(.*\))", text) for text in (old, new))
    if old_call and new_call and old_call[1] == new_call[1]:
        return list(_argument_changes(_parse(old_call[2]), _parse(new_call[2])))
    return [f'was "{old}", is "{new}"']


def _argument_changes(old, new):
    for position, name in enumerate(old.positional):
        if name in new.positional:
            if (now := new.positional.index(name)) != position:
                yield f"argument {name} moved from position {position + 1} to {now + 1}"
        elif name in new.named:
            yield f"argument {name} can no longer be given by position"

    old_names = list(dict.fromkeys(old.positional + old.named))
    new_names = list(dict.fromkeys(new.positional + new.named))
    for name in old_names:
        if name not in new_names:
            yield f"argument {name} was removed or renamed"
        elif name in old.named and name not in new.named:
            yield f"argument {name} can no longer be given by name"
        elif name in old.defaults and name not in new.defaults:
            yield f"argument {name} lost its default"
        elif name in old.defaults and old.defaults[name] != new.defaults[name]:
            yield f"the default of {name} was {old.defaults[name]}, is {new.defaults[name]}"
    for name in new_names:
        if name not in old_names and name not in new.defaults:
            yield f"argument {name} is new and required"

    if old.star and not new.star:
        yield "*args was removed"
    elif old.star and len(new.positional) > len(old.positional):
        yield f"argument {new.positional[-1]} takes a value that went to *args"
    if old.double_star and not new.double_star:
        yield "**kwargs was removed"


def _parse(text):
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    positional = arguments.posonlyargs + arguments.args
    defaults = [
        *zip(reversed(positional), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return _Signature(
        positional=[argument.arg for argument in positional],
        named=[argument.arg for argument in arguments.args + arguments.kwonlyargs],
        defaults={argument.arg: ast.unparse(value) for argument, value in defaults if value},
        star=arguments.vararg is not None,
        double_star=arguments.kwarg is not None,
    )
