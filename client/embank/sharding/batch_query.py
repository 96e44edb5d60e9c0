"""The rows, sums and maxima of many tables, asked in one batch a shard and put together."""

import numpy as np

from embank.rpc.call import Reply
from embank.sharding.route import Route
from embank.sharding.scatter_gather import LookupRequests
from embank_kernels.cpu.batched import splitting
from embank_kernels.cpu.batched.blocks import lay_out, zero_blocks
from embank_kernels.cpu.batched.outputs import Outputs, finish
from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_kernels.types import BlockLayout, Blocks, SpanKind
from embank_protos.codecs import batches


class BatchQuery:
    """One lookup's batch: `add_to` encodes it, `receive` merges, and `finish` writes results.

    `kinds` has a `SpanKind` for each span, and `weights` a factor for each entry. A span that
    travels as its distinct rows is pooled in `finish`, and any other on the shards.

    After `receive`, `arrived` has the block of each span in the form that it travelled in, and
    `seen` has, by shard, how many updates each table had had.
    """

    def __init__(self, route: Route, kinds: Array, weights: Array | None) -> None:
        self.route = route
        self.kinds = kinds
        self.weights = weights
        self.layout = lay_out(route.tables.formats, kinds, *route.spans[2:])
        self.seen: dict[int, Array] = {}
        self._is_own = True  # Whether `arrived` shares its memory with no other results.
        self._sent_kinds = kinds
        self._sent_layout = self.layout
        if route.form:
            self._sent_kinds = np.where(route.form.as_rows, SpanKind.ROWS, kinds)
            self._sent_layout = lay_out(
                route.tables.formats, self._sent_kinds, *route.travelling[2:]
            )

    def add_to(self, requests: LookupRequests) -> None:
        route = self.route
        weights = self.weights
        if weights is not None and route.form:
            weights = route.form.travelling_weights(route.spans, weights)
        for part, packed in zip(route.parts, route.packed, strict=True):
            request, payload = requests[part.shard]
            lines = route.tables.id_line, self._sent_kinds, packed.counts
            batches.encode_batch(request.batch, payload, lines, packed, part.of_entries(weights))

    def receive(self, replies: dict[int, Reply]) -> None:
        route = self.route
        kinds = self._sent_kinds
        layout = self._sent_layout
        # One shard has the whole batch, so there is nothing to merge.
        if route.parts and route.parts[0].entries is None:
            self.arrived = self._blocks(replies, route.parts[0].shard, layout)
            self._is_own = not replies[route.parts[0].shard].response.results
            return
        formats = route.tables.formats
        self.arrived = zero_blocks(layout)
        for part, packed in zip(route.parts, route.packed, strict=True):
            blocks = self._blocks(replies, part.shard, lay_out(formats, kinds, *part.spans[2:]))
            # A count is -1 for a span that has no entry on this shard.
            self.seen[part.shard] = np.where(packed.counts[1], self.seen[part.shard], -1)
            splitting.merge(formats, kinds, route.travelling, layout, self.arrived, part, blocks)

    def new_output(self, shape: tuple[int, int], dtype: DType, is_all: bool) -> Array:
        """An array for `finish` to write.

        `is_all` says that it is the batch's only result. The buffer that arrived can then serve,
        which saves a copy.
        """
        values = self.arrived.values
        if is_all and self._is_own and not self.route.form and values.flags.writeable:
            return np.ndarray(shape, dtype, values)
        return np.empty(shape, dtype)

    def finish(self, outputs: Outputs, result: DType | None) -> Array:
        """Write the outputs, as `result` or in their blocks' types, and return the winners."""
        route = self.route
        return finish(
            route.tables.formats,
            self.kinds,
            self.layout,
            route.spans,
            self.weights,
            route.form,
            self.arrived,
            outputs,
            result,
        )

    def _blocks(self, replies: dict[int, Reply], shard: int, layout: BlockLayout) -> Blocks:
        response, payload = replies[shard]
        if not response.HasField("batch"):
            raise Unavailable(
                f"shard {shard} now runs a release older than this client's; upgrade it"
            )
        result = response.batch
        try:
            self.seen[shard] = np.ndarray(self.kinds.shape, INT64, result.updates)
        except TypeError:
            raise InvalidArgument(
                f"shard {shard} answered {len(self.kinds)} spans with {len(result.updates)} bytes "
                "of `updates`, but each takes 8"
            ) from None
        return batches.decode_blocks(result.blocks, payload, layout)
