"""`embank demo`: two trainers and two shards learn which package a docstring is from."""

from embank.cli.demo.command import demo

__all__ = ["demo"]
