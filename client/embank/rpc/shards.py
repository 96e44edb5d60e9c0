"""The shards as one whole: who they are, and calls to several at once."""

import collections
from collections.abc import Mapping
from typing import Any

from embank.rpc.call import Call, Method, Reply
from embank.rpc.connection import Connection
from embank.rpc.deadline import CURRENT
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, OutcomeUnknown, Unavailable
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL
from embank_protos.wire.payload import PayloadWriter

Requests = Mapping[int, tuple[Any, PayloadWriter]]  # By shard.
_SECONDS_AFTER_A_TIMEOUT = 0.5


class Cluster:
    """Making one waits for the shards, and checks that they are one whole cluster.

    Its connections are closed by `close`, or soon after it has been collected.
    """

    def __init__(self, settings: Settings, parent: "Cluster | None" = None) -> None:
        """In a forked child, `parent` tells which shard belongs at each address."""
        self.settings = settings
        self.watchdog = Watchdog(settings.timeout, owner=self)
        try:
            self.connections = [
                Connection(address, settings, self.watchdog) for address in settings.addresses
            ]
            if parent:
                _inherit(self.connections, parent.connections)
            found = self.describe()
            self.connections = _in_order(self.connections, found)
            for shard in found:
                _check_protocol(self.connections[shard.shard], shard)
        except BaseException:
            self.close()
            raise
        self.size = len(found)
        self.max_call_bytes = min(shard.max_call_bytes for shard in found)
        self.all_on_cpu = all(shard.device == "cpu" for shard in found)
        self.unnamed = sorted(shard.shard for shard in found if not shard.cluster)
        self.set_name(next((shard.cluster for shard in found if shard.cluster), ""))

    def set_name(self, name: str) -> None:
        """From now on, a shard of a cluster with another name refuses this client's requests."""
        self.name = name
        for number, connection in enumerate(self.connections):
            connection.addressee = pb.Addressee(shard=number, shards=self.size, cluster=name)

    def close(self) -> None:
        self.watchdog.stop()

    def describe(self, name: str = "", all_tables: bool = False) -> list[pb.DescribeResponse]:
        """Every shard's answer, with only the namespace's tables and by their short names."""
        namespace = self.settings.namespace
        shards = self._describe(name and namespace.full_name(name), all_tables)
        for shard in shards:
            namespace.narrow(shard)
        return shards

    def count_other_tables(self) -> int:
        """How many tables are outside the namespace. They count against the same limit."""
        namespace = self.settings.namespace
        shards = self._describe("", all_tables=True) if namespace.name else []
        names = {info.spec.name for shard in shards for info in shard.tables}
        return sum(namespace.short_name(name) is None for name in names)

    def _describe(self, name: str, all_tables: bool) -> list[pb.DescribeResponse]:
        deadline = self.watchdog.time + self.settings.timeout
        return [
            connection.describe_within(
                pb.DescribeRequest(name=name, all_tables=all_tables), deadline - self.watchdog.time
            )
            for connection in self.connections
        ]

    def start(self, method: Method, requests: Requests) -> dict[int, Call]:
        """Send to all the shards at once."""
        for _, payload in requests.values():
            check_call_bytes("the request", payload.size, self.max_call_bytes)
        calls = {}
        try:
            for shard in sorted(requests):
                calls[shard] = Call(self.connections[shard], method, *requests[shard])
        except BaseException:
            _cancel(calls)
            raise
        return calls

    def call(self, method: Method, requests: Requests) -> dict[int, Reply]:
        """Every shard's reply, or the first error. It ends with any `Deadline.run` around it."""
        own = CURRENT.get()
        if own and requests and not own.left():
            labels = " and ".join(self.connections[shard].label for shard in sorted(requests)[:8])
            raise own.error(f"this process did not have its request to {labels} ready")
        calls = self.start(method, requests)
        try:
            return {shard: call.reply(self.settings.timeout, own) for shard, call in calls.items()}
        finally:
            _cancel(calls)

    def outcomes(self, calls: Mapping[int, Call], timeout: float) -> dict[int, Reply | Error]:
        """What became of each call. Shards that are silent together cost one timeout."""
        outcomes: dict[int, Reply | Error] = {}
        try:
            for shard, call in calls.items():
                try:
                    outcomes[shard] = call.reply(timeout)
                except Error as error:
                    outcomes[shard] = error
                    if isinstance(error, Unavailable) and not isinstance(error, OutcomeUnknown):
                        timeout = min(timeout, _SECONDS_AFTER_A_TIMEOUT)
        finally:
            _cancel(calls)
        return outcomes


def _inherit(connections: list[Connection], parents: list[Connection]) -> None:
    by_address = {parent.address: parent for parent in parents}
    for connection in connections:
        parent = by_address[connection.address]
        connection.label = parent.label
        connection.addressee = parent.addressee


def _check_protocol(connection: Connection, shard: pb.DescribeResponse) -> None:
    if shard.protocol < PROTOCOL:
        raise InvalidArgument(
            f"{connection.label} speaks protocol {shard.protocol}, but this client needs "
            f"{PROTOCOL}; upgrade the shards first, since they go on serving older clients"
        )


def _cancel(calls: Mapping[int, Call]) -> None:
    for call in calls.values():
        call.cancel()


def _in_order(connections: list[Connection], found: list[pb.DescribeResponse]) -> list[Connection]:
    """Sort the connections by shard, and refuse one that is foreign, doubled or missing."""
    pairs = sorted(zip(connections, found, strict=True), key=lambda pair: pair[1].shard)
    # The majority decides the cluster's size and name, so that the error blames the odd one out.
    counts = collections.Counter(shard.shards for _, shard in pairs)
    names = collections.Counter(shard.cluster for _, shard in pairs if shard.cluster)
    size = max(counts, key=lambda count: (counts[count], count == len(pairs)))
    name = max(names, key=names.__getitem__, default="")
    members = [
        connection.address
        for connection, shard in pairs
        if shard.shards == size and shard.cluster in ("", name)
    ]
    by_number: dict[int, Connection] = {}
    for connection, shard in pairs:
        connection.label = f"shard {shard.shard} of {shard.shards} ({connection.address})"
        if connection.address not in members:
            raise InvalidArgument(
                f"{connection.label} is foreign: it belongs to another cluster "
                f"than {', '.join(members) or 'the other addresses'}"
            )
        if shard.shard in by_number:
            raise InvalidArgument(
                f"shard {shard.shard} of {size} is listed twice, "
                f"as {by_number[shard.shard].address} and as {connection.address}"
            )
        by_number[shard.shard] = connection
    if missing := [f"shard {number}" for number in range(size) if number not in by_number]:
        raise InvalidArgument(
            f"the cluster has {size} shards, but the list is missing {', '.join(missing[:16])}"
        )
    return list(by_number.values())
