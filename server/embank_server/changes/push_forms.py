"""The two messages that hold a push, read into the one form that a shard applies."""

from typing import NamedTuple

import numpy as np

from embank_kernels.cpu.batched import joining
from embank_kernels.cpu.batched.packing import PUSH_LINES, Line
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import Terms
from embank_protos.codecs import batches
from embank_protos.codecs.gradients import decode_term
from embank_protos.limits import MAX_TABLES
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader
from embank_server.state import working_bytes
from embank_server.tables.table_list import TableList, key_of

_LARGEST = 2**63 - 1


class Outline(NamedTuple):
    """What a push says of each span, apart from its bags. It does not keep the payload alive."""

    key: bytes  # of its tables
    sizes: Array  # 0 for a span that is no gradient unless it has a step
    seen: Array  # -1 for none
    steps: Array  # -1 for none
    has_steps: bool


class BatchForm:
    """One batch for all the tables, as clients of protocol 1 send it."""

    def __init__(self, message: pb.PushBatch, payload: memoryview, most_bytes: int) -> None:
        self._message = message
        self._most_bytes = most_bytes
        self._payload = payload
        self._reader = PayloadReader(payload, most_bytes)
        given = batches.decode_lines(message.batch, self._reader, PUSH_LINES)
        data = given.tobytes()
        line_bytes = given.nbytes // PUSH_LINES
        lines = self._lines = np.ndarray(given.shape, INT64, data)
        has_steps = not data.endswith(b"\xff" * line_bytes)  # The last line is not -1 throughout.
        own = lines[Line.ENTRIES], lines[Line.SEEN], lines[Line.STEP]
        self.outline = Outline(data[:line_bytes], *own, has_steps)

    def working_bytes(self) -> int:
        return working_bytes.of_batch(
            self._message.batch, self._payload, working_bytes.CHANGE_ENTRY
        )

    def terms(self, tables: TableList) -> Terms:
        message = self._message
        reader = self._reader
        formats = tables.formats
        batch = batches.decode_batch(
            message.batch, reader, self._lines, formats, tables.label, self._most_bytes
        )
        blocks = batches.decode_blocks(message.blocks, reader, batch.layout)
        terms = Terms(batch.spans, blocks, batch.weights)
        batches.check_terms(terms, formats, tables.label)
        return terms


class ListForm:
    """A message for each table, as clients of protocol 0 send it and their logs hold it."""

    def __init__(self, message: pb.Push, payload: memoryview, most_bytes: int) -> None:
        gradients = self._gradients = message.gradients
        if len(gradients) > MAX_TABLES:
            raise InvalidArgument(
                f"the push has {len(gradients)} gradients, but may have one for each table, "
                f"and there are at most {MAX_TABLES}"
            )
        self._payload = payload
        self._reader = PayloadReader(payload, most_bytes)
        self.outline = Outline(
            key_of([gradient.table for gradient in gradients]),
            np.ones(len(gradients), INT64),
            np.array([_optional(gradient, "seen_updates") for gradient in gradients], INT64),
            np.array([_optional(gradient, "step") for gradient in gradients], INT64),
            any(gradient.HasField("step") for gradient in gradients),
        )

    def working_bytes(self) -> int:
        """The memory to work on the push. That includes copying its gradients into one batch."""
        return len(self._payload) + sum(
            working_bytes.of_bags(gradient.bags, self._payload, working_bytes.CHANGE_ENTRY)
            for gradient in self._gradients
        )

    def terms(self, tables: TableList) -> Terms:
        terms = []
        for gradient, table in zip(self._gradients, tables.tables, strict=True):
            try:
                terms.append(decode_term(gradient, self._reader, table.spec))
            except Error as error:
                raise about(table.spec.label, error) from None
        return joining.terms_of(terms, tables.formats)


def _optional(gradient: pb.Gradient, name: str) -> int:
    value: int = getattr(gradient, name)
    return min(value, _LARGEST) if gradient.HasField(name) else -1
