"""Lists of names in messages."""

from collections.abc import Sequence


def first_few(names: Sequence[str], most: int) -> str:
    """Join at most `most` names, and count the rest: "a, b and 3 more"."""
    text = ", ".join(names[:most])
    return f"{text} and {len(names) - most} more" if len(names) > most else text
