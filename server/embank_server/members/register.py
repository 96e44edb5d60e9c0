"""The record of who leads, in the arbiter."""

from typing import NamedTuple

from google.protobuf import json_format

from embank_kernels.errors import Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_server.arbiters.base import Arbiter
from embank_server.state.standing import MemberCounts

READ_SECONDS = 1.0  # How often a member with nothing to decide reads the record.
_TIMEOUT_SECONDS = 1.0


class Reading(NamedTuple):
    version: str
    record: pb.Leadership | None  # None also if the text is no record.


class Register:
    """For one thread. Both methods raise `Unavailable`, as the arbiter's do."""

    def __init__(self, arbiter: Arbiter, counts: MemberCounts, failover_after: float) -> None:
        self._arbiter = arbiter
        self._counts = counts
        self._timeout = max(_TIMEOUT_SECONDS, failover_after / 2)

    def read(self) -> Reading:
        try:
            entry = self._arbiter.read(self._timeout)
        except Unavailable:
            self._counts.arbiter_up = False
            raise
        self._counts.arbiter_up = True
        return Reading(entry.version, None if entry.text is None else _decoded(entry.text))

    def swap(self, reading: Reading, record: pb.Leadership) -> bool:
        """Store the record, unless the register has changed since the reading."""
        record.serial = reading.record.serial + 1 if reading.record else 1
        text = json_format.MessageToJson(record, indent=None)
        try:
            return self._arbiter.swap(reading.version, text, self._timeout)
        except Unavailable:
            self._counts.arbiter_up = False
            raise


def _decoded(text: str) -> pb.Leadership | None:
    try:
        record = json_format.Parse(text, pb.Leadership(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError):
        return None
    return record if record.leader.process else None
