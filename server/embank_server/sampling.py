"""Statistics of recent updates, from a sample of their rows."""

from collections.abc import Callable

from embank_kernels.device import Groups, Term
from embank_kernels.dtypes import Array
from embank_protos.spec import TableSpec
from embank_server.storage import Storage


class Sampler:
    def __init__(self, spec: TableSpec) -> None:
        self._spec = spec

    def before(
        self, storage: Storage, scalars: Array, positions: Array, groups: Groups, term: Term
    ) -> Callable[[], None] | None:
        """Look at an update that is about to run. Returns what to call after it, if it is sampled."""
        return None

    def observe_staleness(self, updates: int) -> None:
        """Note how many updates old a gradient's lookup was."""
