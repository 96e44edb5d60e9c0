"""Noticing gradients that no `embank.torch.Optimizer` is going to push.

A framework that builds its optimizer from `model.parameters()` never steps a table, so training
looks healthy while the rows stay as they are and their gradients pile up. An `Optimizer` may be
made after a backward pass, though. So the warning comes with the second pass, and gradients are
discarded only once they are also large.
"""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from embank.sharding.table_ref import TableRef
from embank.torch.internals import backward_pass

Tables = frozenset[TableRef]

_PASSES_WITHOUT_AN_OPTIMIZER = 2
_PASSES_WITHOUT_A_STEP = 1000  # Accumulating over so many before the first step is rare.
_MOST_BYTES = 16 << 20  # Of all of a client's gradients that have no optimizer.


@dataclass
class _Waiting:
    passes: int = 0
    last_pass: int | None = None
    unclaimed_bytes: int = 0


class Neglect:
    """Tracks which tables have an optimizer, and warns of those that pile up gradients.

    There is one for each client. Hold its `PendingBatches.lock` to call `note` or `reset`.
    """

    def __init__(self) -> None:
        self.tended: Tables = frozenset()  # The tables of live optimizers that have stepped.
        self._claimed: Tables = frozenset()  # The tables of all live optimizers.
        self._claims: dict[int, tuple[Tables, bool]] = {}  # By optimizer: has it stepped?
        self._waiting: dict[Tables, _Waiting] = {}  # By the tables of one gradient.
        self._warned: set[TableRef] = set()
        self._lost: set[TableRef] = set()

    def claim(self, optimizer: object, tables: Tables) -> None:
        """The optimizer pushes these tables' gradients for as long as it lives."""
        self._claims[id(optimizer)] = tables, False
        weakref.finalize(optimizer, self._release, id(optimizer))
        self._recount()
        if lost := self._lost & tables:
            warnings.warn(
                f"gradients of {_named(lost)} were discarded while there was no "
                "embank.torch.Optimizer, so the first step lacks them; make it before backward()",
                stacklevel=3,
            )

    def stepped(self, optimizer: object) -> None:
        tables, has_stepped = self._claims[id(optimizer)]
        if not has_stepped:
            self._claims[id(optimizer)] = tables, True
            self._recount()

    def note(self, tables: Tables, size: int, discard: Callable[[Tables], None]) -> None:
        """A gradient of `size` bytes has been collected, and not all its tables are `tended`."""
        waiting = self._waiting.setdefault(tables, _Waiting())
        this_pass = backward_pass()
        if this_pass != waiting.last_pass:
            waiting.passes += 1
            waiting.last_pass = this_pass
        if unclaimed := tables - self._claimed:
            waiting.unclaimed_bytes += size
            if waiting.passes >= _PASSES_WITHOUT_AN_OPTIMIZER:
                if sum(each.unclaimed_bytes for each in self._waiting.values()) > _MOST_BYTES:
                    discard(unclaimed)
                    waiting.unclaimed_bytes = 0
                    self._lost |= unclaimed
                self._warn(unclaimed, "there is no embank.torch.Optimizer to push them")
        elif waiting.passes >= _PASSES_WITHOUT_A_STEP:
            reason = f"its embank.torch.Optimizer has made no step in {waiting.passes} passes"
            self._warn(tables - self.tended, reason)

    def reset(self, tables: Tables) -> None:
        """Their gradients have been pushed, or discarded on purpose."""
        if self._waiting:
            self._waiting = {own: w for own, w in self._waiting.items() if own.isdisjoint(tables)}
        self._lost -= tables

    def _warn(self, tables: Tables, reason: str) -> None:
        if not tables <= self._warned:
            self._warned |= tables
            warnings.warn(
                f"{_named(tables)} is not being trained: backward() collects gradients, but "
                f"{reason}. Call step() on an embank.torch.Optimizer(model) beside your own "
                "optimizer, or use embank.torch.convert, which needs none. To freeze the module, "
                "call its requires_grad_(False)",
                stacklevel=1,
            )

    def _release(self, key: int) -> None:
        """A finalizer, so it takes no lock."""
        del self._claims[key]
        self._recount()

    def _recount(self) -> None:
        claims = list(self._claims.values())
        self._claimed = frozenset().union(*[tables for tables, _ in claims])
        self.tended = frozenset().union(*[tables for tables, stepped in claims if stepped])


def _named(tables: Tables | set[TableRef]) -> str:
    first = min(table.spec.label for table in tables)
    return f"{first} (and {len(tables) - 1} more)" if len(tables) > 1 else first
