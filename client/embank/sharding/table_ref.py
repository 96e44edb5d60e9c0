"""What a client knows of a table."""

from collections.abc import Callable

from embank_kernels.dtypes import DType
from embank_kernels.errors import InvalidArgument, NotFound
from embank_protos.codecs.modes import decode_mode
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import table_pb2 as pb


class TableRef:
    """Shared by all of a client's handles to one table, and moved on when a load replaces it."""

    def __init__(self, info: pb.TableInfo, find: Callable[[str], pb.TableInfo | None]) -> None:
        self.id, self.lineage = info.id, info.lineage
        self.spec, self.mode = decode_spec(info.spec), decode_mode(info.mode)
        self.dropped = False  # By this client.
        self._find = find

    def check_alive(self) -> None:
        if self.dropped:
            raise NotFound(f"{self.spec.label} has been dropped")

    def check_suits(self, dim: int, compute_type: DType) -> None:
        """Refuse what was made for the table that a load has since replaced by an unlike one."""
        if dim != self.spec.dim or compute_type != self.spec.compute_type:
            raise InvalidArgument(
                f"this was made for rows of {dim} {compute_type}, but a load has since made them "
                f"{self.spec.dim} {self.spec.compute_type}"
            )

    def update(self, info: pb.TableInfo) -> None:
        if info.id != self.id:
            self.spec, self.id = decode_spec(info.spec), info.id
        self.mode, self.dropped = decode_mode(info.mode), False

    def refresh(self) -> bool:
        """Ask the shards again. Returns whether a call built for the old table suits the new."""
        old, info = self.spec, self._find(self.spec.name)
        if info is None or info.lineage != self.lineage:
            raise NotFound(f"{old.label} has been dropped") from None
        self.update(info)
        return (old.dim, old.rows, old.dtype) == (self.spec.dim, self.spec.rows, self.spec.dtype)
