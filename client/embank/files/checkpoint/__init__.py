"""Checkpoints: tables and parameters in a folder on the caller's disk. See docs/checkpoints.md."""
