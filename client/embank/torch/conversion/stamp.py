"""The values of a stand-in, by which any edit of it shows.

They are the digits of its number of steps and, negated, of a number for its table. So not only an
initialisation or a clamp changes them, but also putting back an earlier copy, and copying from
another model's stand-in or averaging with it. Each digit is an integer from 64 to 127, which every
float type holds exactly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from embank.torch.arrays import as_array

_BASE = 64
_STEP_DIGITS = 3
_TABLE_DIGITS = 4
_STEPS = _BASE**_STEP_DIGITS  # The count goes round after so many.
LENGTH = _STEP_DIGITS + _TABLE_DIGITS


def _digits(number: int, count: int) -> list[float]:
    return [_BASE + number // _BASE**place % _BASE for place in range(count)]


class Stamp:
    def __init__(self, lineage: int) -> None:
        """`lineage` is the table's: random, and the same on every rank."""
        self.steps = 0
        self._table = [-digit for digit in _digits(lineage, _TABLE_DIGITS)]
        self.values = self._values_at(0)

    def advance(self, steps: int = 1) -> None:
        self.steps += steps
        self.values = self._values_at(self.steps)

    def steps_until(self, values: Sequence[float]) -> int | None:
        """How far ahead these values are, if they are a later stamp of the same table."""
        digits = values[:_STEP_DIGITS]
        if not all(_BASE <= digit < 2 * _BASE for digit in digits):
            return None
        steps = sum(int(digit - _BASE) * _BASE**place for place, digit in enumerate(digits))
        ahead = (steps - self.steps) % _STEPS
        return ahead if values == self._values_at(steps) and ahead < _STEPS // 2 else None

    def write(self, parameter: Tensor) -> None:
        if parameter.is_cpu:
            as_array(parameter)[0, :LENGTH] = self.values
        else:
            parameter.detach()[0, :LENGTH] = torch.tensor(self.values)

    def _values_at(self, steps: int) -> list[float]:
        return _digits(steps, _STEP_DIGITS) + self._table


def read_all(parameters: Sequence[Tensor]) -> list[list[float]]:
    """Each one's values. Those on one device are read together, since a GPU makes each wait."""
    if len(parameters) == 1:
        return [parameters[0].detach()[0, :LENGTH].tolist()]
    try:
        with torch.no_grad(), torch.autocast(parameters[0].device.type, enabled=False):
            values: list[list[float]] = torch.cat(list(parameters))[:, :LENGTH].tolist()
    except RuntimeError:  # They differ in device or in size.
        return [read_all([parameter])[0] for parameter in parameters]
    return values
