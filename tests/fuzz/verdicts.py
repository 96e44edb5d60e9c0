"""What counts as a clear refusal."""

import re

import embank


class Unclear(AssertionError):
    """A refusal that blames embank, or says nothing. One is reported for each `kind`."""

    def __init__(self, text, detail=""):
        super().__init__(f"{text}\n{detail}")
        self.kind = re.sub(r"[0-9]+", "", text)[:60]


def refusal(error):
    """The name of the outcome, for an error that is a fair answer to bad input."""
    if isinstance(error, embank.Internal) or not str(error):
        raise Unclear(f"{type(error).__name__}: {error}") from error
    return type(error).__name__
