"""Libraries that only some formats need."""

import importlib
from typing import Any

from embank_kernels.errors import InvalidArgument


def import_extra(module: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidArgument(
            f"{needed_for} needs `pip install 'embank[{extra}]'`: {error}"
        ) from None
