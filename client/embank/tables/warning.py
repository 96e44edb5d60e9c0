"""Warnings that point at the user's own line, however deep in the client they arise."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("embank."):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)
