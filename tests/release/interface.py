"""List the public interface of whichever embank is on the path: `python interface.py SOURCE`.

A listing maps the name of each thing that a program may rely on to a short description of it, and
is stored as one `name: description` a line. `comparison.py` says which differences break a program.

This file also runs on a release's code, so it uses public names only. It finds the two programs
through the scripts of SOURCE/pyproject.toml. Annotations, docstrings, help texts and the modules
that things are defined in are left out.
"""

import argparse
import ast
import collections
import contextlib
import dataclasses
import importlib
import importlib.util
import inspect
import operator
import os
import pkgutil
import sys
import textwrap
import tomllib
import urllib.request
from pathlib import Path
from unittest import mock

import numpy as np
import typer
from prometheus_client.parser import text_string_to_metric_families

import embank

MODULES = (
    "embank",
    "embank.init",
    "embank.optim",
    "embank.expr",
    "embank.torch",
    "embank.jax",
    "embank_kernels",
    "embank_kernels.expr",
)
# Programs receive these and cannot make them, since their constructors take private objects.
_RESULTS = {"Client", "Expr", "Gradient", "Lookup", "Parameter", "Prefetched", "Table"}
_RESULTS |= {"Backward", "Changes", "FeatureGradient", "FeatureLookup"}
_MACHINE_DEPENDENT_FLAGS = {"--threads"}
_OPERATORS = {name for name in dir(operator) if name.startswith("__")}
_OPERATORS |= {f"__r{name[2:]}" for name in _OPERATORS}
_OPERATORS |= {"__enter__", "__exit__", "__hash__", "__iter__", "__len__"}


def listing(source, inherited=False):
    """The whole interface. `source` is the folder of its pyproject.toml.

    With `inherited`, it includes what classes inherit from other libraries. A release does not
    promise those members, but one of them may stand in for an override that has been removed.
    """
    scripts = tomllib.loads(Path(source, "pyproject.toml").read_text())["project"]["scripts"]
    # An earlier release lacks some of the modules.
    modules = [importlib.import_module(name) for name in MODULES if importlib.util.find_spec(name)]
    return {
        **python_names(modules, inherited),
        **_lazy_array_members(inherited),
        **server_flags(pkgutil.resolve_name(scripts["embank-server"])),
        **commands(pkgutil.resolve_name(scripts["embank"])),
        **metrics(_scrape_after_training()),
    }


def to_text(entries):
    return "".join(f"{name}: {description}\n" for name, description in entries.items())


def from_text(text):
    return dict(line.split(": ", 1) for line in text.splitlines() if not line.startswith("#"))


def python_names(modules, inherited=False):
    """What these modules export, with the arguments, members and base classes of each."""
    exports = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in sorted(module.__all__)
    }
    entries = {}
    for name, value in exports.items():
        if inspect.isclass(value):
            entries[name] = _constructor(name, value)
            entries |= {f"{name} is a {base}": "base" for base in _bases(value, exports)}
            members = _members(value, inherited)
            entries |= {f"{name}.{member}": members[member] for member in sorted(members)}
        elif callable(value):
            entries[name] = f"function{_arguments(value)}"
        else:
            entries[name] = "module" if inspect.ismodule(value) else "attribute"
    return entries


def _lazy_array_members(inherited):
    """Programs call methods on what `lazy` returns, although its class is not exported."""
    members = _members(type(embank.expr.lazy(np.zeros((1, 1)))), inherited)
    return {f"embank.expr.lazy().{member}": members[member] for member in sorted(members)}


def _constructor(name, cls):
    if name.rpartition(".")[2] in _RESULTS:
        return "class"
    if issubclass(cls, BaseException) and not inspect.isfunction(cls.__init__):
        return "class(*args)"  # Python has no signature for the built-in constructor.
    return f"class{_arguments(cls)}"


def _package(cls):
    return cls.__module__.partition(".")[0]


def _is_ours(cls):
    return _package(cls).startswith("embank")


def _bases(cls, exports):
    """The base classes that a program can name in `except` or `isinstance`."""
    for base in cls.__mro__[1:-1]:
        if _is_ours(base):
            yield from (name for name, value in exports.items() if value is base)
        elif _package(base) == "builtins":
            yield base.__name__
        elif _package(base) not in ("abc", "typing"):
            yield f"{_package(base)} {base.__name__}"


def _members(cls, inherited):
    members = {}
    for base in reversed(cls.__mro__[:-1]):
        if not (_is_ours(base) or inherited):
            continue
        fields = [*inspect.get_annotations(base), *_assigned_attributes(base)]
        members |= {name: "attribute" for name in fields if not name.startswith("_")}
        for name, value in vars(base).items():
            if name in _OPERATORS and callable(getattr(cls, name)):
                members[name] = "operator"
            elif name.startswith("_"):
                continue
            elif isinstance(value, classmethod | staticmethod):
                members[name] = f"classmethod{_arguments(getattr(base, name))}"
            elif inspect.isfunction(value):
                members[name] = f"method{_arguments(value.__get__(cls))}"
            else:
                members[name] = "attribute"  # A field and a property read alike.
    return members


def _assigned_attributes(cls):
    """Each `x` of a `self.x = ...` in the class's source, which the class object does not show."""
    if not _is_ours(cls):
        return []
    try:
        source = inspect.getsource(cls)
    except OSError:  # A generated class, such as the base of a named tuple.
        return []
    return [
        node.attr
        for node in ast.walk(ast.parse(textwrap.dedent(source)))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]


class _Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _arguments(function):
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter.default))
        for parameter in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def _default(value):
    """A default in a form that is valid Python, and the same in every process."""
    if value is inspect.Parameter.empty:
        return value
    if dataclasses.is_dataclass(value) and not inspect.isclass(value):
        # Fields at their own defaults are left out, so that the class may gain more.
        changed = [
            f"{field.name}={_default(getattr(value, field.name))!r}"
            for field in dataclasses.fields(value)
            if getattr(value, field.name) != field.default
        ]
        return _Source(f"{type(value).__name__}({', '.join(changed)})")
    if repr(value).startswith("<"):
        return _Source(getattr(value, "__name__", "..."))
    return value


class _WatchedEnvironment(collections.UserDict):
    """Has no variables, and notes those that are asked for."""

    def __init__(self):
        super().__init__()
        self.asked = set()

    def __contains__(self, name):
        self.asked.add(name)
        return False

    def __missing__(self, name):
        self.asked.add(name)
        raise KeyError(name)


def _intercept(main, cls, method):
    """Run `main` until it calls this method, and return the object that it calls it on."""
    with (
        mock.patch.object(cls, method, autospec=True, side_effect=SystemExit) as call,
        contextlib.suppress(SystemExit),
    ):
        main()
    return call.call_args.args[0]


def server_flags(main):
    """The flags and variables of a program that uses argparse."""
    with mock.patch.object(os, "environ", _WatchedEnvironment()) as environment:
        parser = _intercept(main, argparse.ArgumentParser, "parse_known_args")
    entries = {"embank-server": "command()"}
    for action in parser._actions:
        for flag in action.option_strings:
            if action.default == argparse.SUPPRESS:
                description = "switch"
            elif flag in _MACHINE_DEPENDENT_FLAGS and not action.required:
                description = "default depends on the machine"
            else:
                description = _option(action.required, action.nargs == 0, action.default)
            entries[f"embank-server {flag}"] = description
    for variable in sorted(environment.asked):
        if variable.startswith("EMBANK_"):
            entries[f"embank-server ${variable}"] = "variable"
    return entries


def commands(main):
    """The commands, arguments and options of a program that uses Typer."""
    return _command("embank", typer.main.get_command(_intercept(main, typer.Typer, "__call__")))


def _command(name, command):
    arguments, options = [], {}
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            if parameter.nargs == -1:
                arguments.append(f"*{parameter.name}")
            elif parameter.required:
                arguments.append(parameter.name)
            else:
                arguments.append(f"{parameter.name}={_plain(parameter.default)!r}")
            continue
        for flag in (*parameter.opts, *parameter.secondary_opts):
            key = f"{name} {flag}"
            options[key] = _option(parameter.required, parameter.is_flag, parameter.default)
            if parameter.multiple:
                options[f"{key} {flag}"] = "repeatable"
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar
        options |= {f"{name} ${variable}": "variable" for variable in variables or ()}
    entries = {name: f"command({', '.join(arguments)})", **options}
    for word, subcommand in getattr(command, "commands", {}).items():
        entries |= _command(f"{name} {word}", subcommand)
    return entries


def _option(required, switch, default):
    if required:
        return "required"
    return f"{'switch, ' if switch else ''}default {_plain(default)!r}"


def _plain(value):
    """A parsed flag's value, without the private class that holds it."""
    if dataclasses.is_dataclass(value):
        return dataclasses.astuple(value)
    if isinstance(value, tuple):
        return tuple(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def metrics(scrape):
    """The type and the labels of each of embank's series in the text of a scrape."""
    entries = {}
    for family in text_string_to_metric_families(scrape):
        if not family.name.startswith("embank_"):
            continue
        if not family.samples:
            entries[f"metric {family.name}"] = "no samples"
        for sample in family.samples:
            labels = ", ".join(sorted(sample.labels))
            entries[f"metric {sample.name}"] = f"{family.type} {{{labels}}}"
    return dict(sorted(entries.items()))


def _scrape_after_training():
    """A series shows its labels only once it has a sample. This gives one to every metric."""
    with embank.LocalCluster() as cluster, embank.connect(cluster.addresses, rank=0) as client:
        table = client.create_table(
            "t", rows=4, dim=2, optimizer=embank.optim.Rprop(), update=embank.Sync(1)
        )
        table.push([0], [[1.0, -1.0]])
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(cluster.metrics_urls[0], timeout=60) as answer:
            return answer.read().decode()


if __name__ == "__main__":
    print(to_text(listing(sys.argv[1])), end="")
