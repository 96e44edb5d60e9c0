"""The `embank` command."""

from embank.cli.app import main

__all__ = ["main"]
