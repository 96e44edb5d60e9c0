"""A tape of bytes, read as the decisions that build an input.

Every tape builds some input, and a small change to the tape makes a small change to it. So a fuzzer
that knows only bytes can explore messages, JSON and files with valid checksums.
"""

import math
import struct

_EDGES = (7, 8, 15, 16, 24, 31, 32, 40, 53, 62, 63, 64)  # In bits.
_INTEGERS = (-1, -2, -3, -(2**31), -(2**63), *(2**n + d for n in _EDGES for d in (-1, 0, 1)))
_REALS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-320, 1e-45, 7e4, 3e38, 1e39, 1e308, -1e308, 2.0**63)
_REALS += (math.inf, -math.inf, math.nan)
_TEXTS = ("", " ", "\0", "\n", '"', "../up", "/", "{0}%s", "é\u202e", "x" * 129, "x" * 20_000)


class Choices:
    """Past the tape's end, each choice is the first one."""

    def __init__(self, tape):
        self._tape = tape
        self.used = 0

    def bytes(self, count):
        taken = self._tape[self.used : self.used + count]
        self.used += count
        return taken.ljust(count, b"\0")

    def below(self, limit):
        if limit <= 1:
            return 0
        return int.from_bytes(self.bytes(((limit - 1).bit_length() + 7) // 8), "little") % limit

    def one_in(self, count):
        return self.below(count) == count - 1

    def pick(self, options):
        return options[self.below(len(options))]

    def integer(self, near=0):
        """Small, next to `near`, at the edge of some type, or anything."""
        kind = self.below(8)
        if kind < 2:
            return self.below(10)
        if kind < 4:
            return near + self.pick((1, -1, 2, -2, 8, -8, 16, near, -(near // 2)))
        if kind < 7:
            return self.pick(_INTEGERS)
        return int.from_bytes(self.bytes(self.pick((1, 2, 4, 8))), "little")

    def real(self):
        return struct.unpack("<d", self.bytes(8))[0] if self.one_in(8) else self.pick(_REALS)

    def text(self, near=""):
        if self.one_in(2):
            return self.pick(_TEXTS)
        return near[: self.below(len(near) + 1)] + chr(self.below(128))
