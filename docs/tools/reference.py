"""Write the reference as HTML: the public Python API by pdoc, and the two programs' help.

Fails if a public name is missing from its page, or has no docstring.
"""

import abc
import ast
import importlib
import inspect
import os
import re
import subprocess
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, cast

import typer
from numpy.typing import NDArray
from pdoc import doc, doc_ast, render

_MODULES = (
    "embank",
    "embank.init",
    "embank.optim",
    "embank.expr",
    "embank.torch",
    "embank.jax",
    "embank_kernels",
)
# Programs only receive these, so their constructors are not public.
_RECEIVED = {
    *("Backward", "Changes", "Client", "Expr", "FeatureGradient", "FeatureLookup", "Gradient"),
    *("Lookup", "Parameter", "Prefetched", "Table", "TableInfo"),
}
_PYTORCH_HOOKS = {"extra_repr"}


def main(folder: Path) -> None:
    """Write the pages into FOLDER."""
    modules = {name: doc.Module.from_name(name) for name in _MODULES}
    _trim_classes(modules)
    _shorten_annotations(modules)
    pages = {**modules, "commands": _commands()}
    render.configure(docformat="google", show_source=False)
    files = {
        f"{name.replace('.', '/')}.html": render.html_module(page, pages)
        for name, page in pages.items()
    }
    files["index.html"] = render.html_index(pages)
    files["search.js"] = render.search_index(pages)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content, encoding="utf-8")
    if faults := [fault for name in _MODULES for fault in _faults(name, folder)]:
        sys.exit("\n".join(faults))
    print(f"The reference is at {folder / 'index.html'}")


def _trim_classes(modules: Mapping[str, doc.Module]) -> None:
    """Make each class show all that a program may use of it, and nothing else.

    pdoc leaves out what a class inherits from a private base, such as `Table.info`, and names
    that base.
    """
    classes = [each for module in modules.values() for each in module.classes]
    public = {each.obj for each in classes}
    for each in classes:
        inherited = [
            member
            for (module, _), members in each.inherited_members.items()
            if _is_ours(module)
            for member in members
        ]
        hidden = _PYTORCH_HOOKS | ({"__init__"} if each.name in _RECEIVED else set())
        if issubclass(each.obj, Exception):
            inherited = []  # `Error` has them, once for all errors.
        members = [
            member for member in (*each.own_members, *inherited) if member.name not in hidden
        ]
        each.own_members = sorted(members, key=lambda member: member.name != "__init__")
        each.members = {member.name: member for member in members}
        each.inherited_members = {}
        each.bases = _nearest_public_bases(each.obj, public)
        for member in members:
            if isinstance(member, doc.Function):
                member.decorators = [name for name in member.decorators if name == "@classmethod"]


def _nearest_public_bases(cls: type, public: set[type]) -> list[tuple[str, str, str]]:
    """Each is a module, a name and the text to show, as pdoc wants them."""
    bases: list[type] = []
    for base in cls.__mro__[1:-1]:
        is_public = base in public or not _is_ours(base.__module__)
        is_plumbing = base in (abc.ABC, Generic)
        if is_public and not is_plumbing and not any(issubclass(nearer, base) for nearer in bases):
            bases.append(base)
    return [
        (base.__module__, base.__name__, f"{base.__module__}.{base.__name__}") for base in bases
    ]


class _Annotation(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _shorten_annotations(modules: Mapping[str, doc.Module]) -> None:
    """Name types as programs import them, and leave aliases such as `ArrayLike` unexpanded."""
    classes = [each for module in modules.values() for each in module.classes]
    # Reversed, so that a class which two modules export has its name in the first.
    public = {".".join(each.taken_from): each.fullname for each in reversed(classes)}

    def public_name(path: re.Match[str]) -> str:
        return public.get(path[0], path[0].rpartition(".")[2])

    def shorten(annotation: object, written: ast.expr | None) -> Any:
        if annotation is inspect.Parameter.empty:
            return annotation
        text = inspect.formatannotation(annotation)
        if written and "numpy." in text:
            return _Annotation(ast.unparse(written))
        text = text.replace(inspect.formatannotation(NDArray[Any]), "numpy.ndarray")
        return _Annotation(re.sub(r"\bembank[\w.]+", public_name, text))

    def shorten_signature(function: doc.Function) -> None:
        tree = doc_ast.parse(cast(types.FunctionType, function.obj))
        signature = function.signature
        arguments = [node for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
        written = {argument.arg: argument.annotation for argument in arguments}
        function.signature = signature.replace(
            parameters=[
                each.replace(annotation=shorten(each.annotation, written.get(each.name)))
                for each in signature.parameters.values()
            ],
            return_annotation=shorten(signature.return_annotation, tree.returns),
        )

    owners: list[doc.Module | doc.Class] = [*modules.values(), *classes]
    for owner in owners:
        for member in owner.members.values():
            if isinstance(member, doc.Function):
                shorten_signature(member)
            elif isinstance(member, doc.Variable):
                member.annotation = shorten(member.annotation, None)


def _is_ours(module: str) -> bool:
    return module.startswith("embank")


def _commands() -> doc.Module:
    """A page for the two programs. pdoc takes it as a module with nothing but a docstring."""
    commands = _output("typer", "embank.cli.app", "utils", "docs", "--name", "embank")
    # Typer's list of commands cuts their summaries short, and the page's contents have them all.
    commands = re.sub(r"\*\*Commands\*\*:\n\n(\* .*\n)+", "", commands)
    flags = _output("embank_server", "--help")
    page = doc.Module(types.ModuleType("commands"))
    page.docstring = f"{commands}\n# `embank-server`\n\n```text\n{flags}```\n"
    return page


def _output(module: str, *arguments: str) -> str:
    environment = {**os.environ, "COLUMNS": "100"}
    command = [sys.executable, "-m", module, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def _faults(module_name: str, folder: Path) -> Iterator[str]:
    """Compare a page with what Python itself finds in the module."""
    html = (folder / f"{module_name.replace('.', '/')}.html").read_text(encoding="utf-8")
    for name, value in _public_names(importlib.import_module(module_name)):
        if f'id="{name}"' not in html:
            yield f"{module_name}.{name} is missing from the reference"
        elif not inspect.getdoc(value):
            yield f"{module_name}.{name} has no docstring"
    for section in re.findall(r"<p>(Args|Returns|Raises|Attributes):", html):
        yield f"a docstring in {module_name} has a malformed {section} section"


def _public_names(module: types.ModuleType) -> Iterator[tuple[str, object]]:
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        yield name, value
        if not inspect.isclass(value):
            continue
        bases = [value] if issubclass(value, Exception) else value.__mro__
        own = {member for base in bases if _is_ours(base.__module__) for member in vars(base)}
        for member in sorted(own - _PYTORCH_HOOKS):
            found = getattr(value, member, None)
            is_method = inspect.isroutine(found) or isinstance(found, property)
            if is_method and not member.startswith("_"):
                yield f"{name}.{member}", found


if __name__ == "__main__":
    typer.run(main)
