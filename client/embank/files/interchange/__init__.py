"""Rows alone, to and from the files of other tools. See docs/checkpoints.md."""
