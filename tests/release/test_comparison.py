"""The check itself: small programs are listed before and after a change, and compared."""

import argparse
import importlib.util
import itertools
import os
import sys
from typing import Annotated

import pytest
import typer

from tests.release import interface
from tests.release.comparison import breaks

LIBRARY = """
import collections, dataclasses
__all__ = ["Error", "Missing", "Normal", "Store", "connect"]

class Error(Exception): pass
class Missing(Error, KeyError): pass

@dataclasses.dataclass(frozen=True)
class Normal:
    std: float = 1.0

def connect(host, port=1, *, timeout=60, init=Normal()): pass

class _Base(collections.UserDict):
    def close(self, wait=True): pass

class Store(_Base):
    def __init__(self): self.size = 0
    def __add__(self, other): pass
    def get(self, key): pass
    def push(self, *rows, **options): pass
    @property
    def name(self): pass
    @classmethod
    def open(cls, path): pass
"""


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """What breaks if one piece of LIBRARY's text is replaced by another."""
    numbers = itertools.count()

    def listing(source, inherited):
        path = tmp_path / f"{next(numbers)}.py"
        path.write_text(source)
        spec = importlib.util.spec_from_file_location("embank_toy", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        return interface.python_names([module], inherited)

    def compare(old, new):
        assert old in LIBRARY
        released = interface.from_text(interface.to_text(listing(LIBRARY, inherited=False)))
        messages = breaks(released, listing(LIBRARY.replace(old, new), inherited=True))
        return [message.removeprefix("embank_toy.") for message in messages]

    return compare


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', "connect"', "", "connect: removed"),
        ("host,", "address,", "connect: argument host was removed or renamed"),
        ("timeout=60, ", "", "connect: argument timeout was removed or renamed"),
        ("host, port=1", "port=1, host=2", "connect: argument host moved from position 1 to 2"),
        ("port=1", "tls=None, port=1", "connect: argument port moved from position 2 to 3"),
        ("port=1, *", "*, port=1", "connect: argument port can no longer be given by position"),
        ("host,", "host, /,", "connect: argument host can no longer be given by name"),
        ("timeout=60", "timeout=30", "connect: the default of timeout was 60, is 30"),
        ("Normal()", "Normal(2)", "connect: the default of init was Normal(), is Normal(std=2)"),
        ("timeout=60", "timeout", "connect: argument timeout lost its default"),
        ("timeout=60", "timeout=60, token", "connect: argument token is new and required"),
        ("float = 1.0", "float = 2.0", "Normal: the default of std was 1.0, is 2.0"),
        ("std:", "scale:", "Normal.std: removed"),
        ("Error, KeyError", "Error", "Missing is a KeyError: removed"),
        ("Error, KeyError", "KeyError", "Missing is a embank_toy.Error: removed"),
        ("def close", "def _close", "Store.close: removed"),
        ("wait=True", "wait=False", "Store.close: the default of wait was True, is False"),
        ("def name", "def _name", "Store.name: removed"),
        ("self.size", "self._size", "Store.size: removed"),
        ("__add__", "_add", "Store.__add__: removed"),
        ("*rows, ", "", "Store.push: *args was removed"),
        (", **options", "", "Store.push: **kwargs was removed"),
        ("*rows", "to=0, *rows", "Store.push: argument to takes a value that went to *args"),
        ("    @property\n", "", 'Store.name: was "attribute", is "method()"'),
        ("    @classmethod\n", "", 'Store.open: was "classmethod(path)", is "method(path)"'),
    ],
)
def test_a_breaking_change_to_a_library_is_reported(edit, old, new, message):
    assert message in edit(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("port=1", "port=1, tls=None"),
        ("timeout=60", "token=None, timeout=60"),
        ("timeout=60, init=Normal()", "init=Normal(), timeout=60"),
        ("host,", "host='here',"),
        ("*, timeout=60,", "timeout=60, *,"),
        ("host,", "host: str,"),
        ("wait=True): pass", "wait=True) -> None: 'Close it.'"),
        ("float = 1.0", "float = 1.0\n    mean: float = 0.0"),
        ("self.size = 0", "pass\n    size = property(len)"),
        ("*rows", "*gradients"),
        ("_Base", "_Handle"),
        ('"connect"]', '"connect", "later"]\ndef later(required): pass'),
        ("    def get(self, key): pass\n", ""),
    ],
)
def test_a_compatible_change_to_a_library_is_not(edit, old, new):
    assert edit(old, new) == []


def flags(variable="EMBANK_PORT", **options):
    def main():
        os.environ.get(variable)
        parser = argparse.ArgumentParser()
        for name, settings in options.items():
            parser.add_argument(f"--{name}", **settings)
        parser.parse_args()

    return interface.server_flags(main)


def test_a_removed_or_changed_flag_is_reported():
    port = {"default": 1}
    released = flags(port=port)
    assert breaks(released, flags(port=port, host={})) == []
    assert breaks(released, flags()) == ["embank-server --port: removed"]
    assert breaks(released, flags("EMBANK_P", port=port)) == ["embank-server $EMBANK_PORT: removed"]
    assert breaks(released, flags(port={"default": 2})) == [
        'embank-server --port: was "default 1", is "default 2"'
    ]
    assert breaks(released, flags(port=port, host={"required": True})) == [
        "embank-server --host: new and required"
    ]


def test_the_default_number_of_threads_may_differ_between_machines():
    assert breaks(flags(threads={"default": 2}), flags(threads={"default": 8})) == []


def commands(**functions):
    app = typer.Typer(add_completion=False)
    app.callback()(lambda: None)
    for name, function in functions.items():
        app.command(name)(function)
    return interface.commands(lambda: app())


def test_a_removed_or_changed_command_is_reported():
    def save(table: str, path: str, timeout: float = 60): ...
    def swapped(path: str, table: str, timeout: float = 60.0): ...
    def renamed(table: str, path: str, wait: float = 60): ...
    def stricter(table: str, path: str, to: Annotated[str, typer.Option()], timeout: float = 6): ...

    released = commands(save=save)
    assert breaks(released, commands(save=save, load=stricter)) == []
    assert "embank save: removed" in breaks(released, commands(store=save))
    assert breaks(released, commands(save=renamed)) == ["embank save --timeout: removed"]
    assert breaks(released, commands(save=swapped)) == [
        "embank save: argument table moved from position 1 to 2",
        "embank save: argument path moved from position 2 to 1",
    ]
    assert breaks(released, commands(save=stricter)) == [
        'embank save --timeout: was "default 60", is "default 6"',
        "embank save --to: new and required",
    ]


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("embank_rows", "embank_stored_rows", "removed"),
        ('embank_rows{table="t"} 1\n', "", 'was "gauge {table}", is "no samples"'),
        ("gauge", "untyped", 'was "gauge {table}", is "unknown {table}"'),
        ("table=", "name=", 'was "gauge {table}", is "gauge {name}"'),
    ],
)
def test_a_removed_or_changed_metric_is_reported(old, new, change):
    scrape = '# TYPE embank_rows gauge\nembank_rows{table="t"} 1\n'
    released, today = interface.metrics(scrape), interface.metrics(scrape.replace(old, new))
    assert breaks(released, today) == [f"metric embank_rows: {change}"]
