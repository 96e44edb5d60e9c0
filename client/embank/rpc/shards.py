"""The shards as one whole: who they are, and calls to several at once."""

from collections.abc import Mapping
from typing import Any

from embank.rpc.call import Call, Method, Reply
from embank.rpc.connection import Connection
from embank.rpc.deadline import CURRENT
from embank.rpc.member import Member, serves
from embank.rpc.members import Members
from embank.rpc.roll_call import Latecomer, RollCall
from embank.rpc.roster import check_unmixed, check_whole
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, OutcomeUnknown, Unavailable
from embank_protos.codecs.status import MemberMissing
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL
from embank_protos.wire.payload import PayloadWriter

Requests = Mapping[int, tuple[Any, PayloadWriter]]  # By shard.
_SECONDS_AFTER_A_TIMEOUT = 0.5
_ANSWERS = (OutcomeUnknown, MemberMissing)  # Each is an `Unavailable`, but no silence.


class Cluster:
    """Making one waits for the shards, and checks that they are one whole cluster.

    Its connections are closed by `close`, or soon after it has been collected.
    """

    def __init__(self, settings: Settings, parent: "Cluster | None" = None) -> None:
        """In a forked child, `parent` tells which shard belongs at each address."""
        self.settings = settings
        self.watchdog = Watchdog(settings.timeout, owner=self)
        self.connections: list[Connection] = []  # By shard.
        self._latecomers: list[Latecomer] = []  # The watchdog's hold on them is weak.
        try:
            found = self._inherit(parent) if parent else self._connect()
            self._check_roster(found)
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
            connection.members.addressee = pb.Addressee(
                shard=number, shards=self.size, cluster=name
            )

    def close(self) -> None:
        self.watchdog.stop()

    def describe(self, name: str = "", all_tables: bool = False) -> list[pb.DescribeResponse]:
        """Every shard's answer, with only the namespace's tables and by their short names."""
        namespace = self.settings.namespace
        shards = self._describe(name and namespace.full_name(name), all_tables)
        for shard in shards:
            namespace.narrow(shard)
        return shards

    def describe_all_namespaces(self) -> list[pb.DescribeResponse]:
        """Every shard's answer, with all its tables and by their full names."""
        return self._describe("", all_tables=True)

    def count_other_tables(self) -> int:
        """How many tables are outside the namespace. They count against the same limit."""
        namespace = self.settings.namespace
        shards = self.describe_all_namespaces() if namespace.name else []
        names = {info.spec.name for shard in shards for info in shard.tables}
        return sum(namespace.short_name(name) is None for name in names)

    def _connect(self) -> list[pb.DescribeResponse]:
        """Returns the answer of each shard's leader, or replica."""
        deadline = self.watchdog.time + self.settings.timeout
        roll_call = RollCall(self.settings, self.watchdog)
        pairs = list(zip(roll_call.connections, roll_call.answers, strict=True))
        pairs.sort(key=lambda pair: pair[1].shard)
        self.connections = [connection for connection, _ in pairs]
        self._check_roster([answer for _, answer in pairs])
        for connection, answer in pairs:
            connection.name = f"shard {answer.shard} of {answer.shards}"
            connection.members.addressee = pb.Addressee(shard=answer.shard, shards=answer.shards)
        self._latecomers = [Latecomer(each, self.connections) for each in roll_call.latecomers]
        found = []
        for connection, answer in pairs:
            if serves(answer.standing):
                connection.note(answer.mark)
                found.append(answer)
            else:
                seconds = deadline - self.watchdog.time
                found.append(connection.describe_within(pb.DescribeRequest(), seconds))
        return found

    def _inherit(self, parent: "Cluster") -> list[pb.DescribeResponse]:
        def member_at(address: str) -> Member:
            return Member(address, self.settings, self.watchdog)

        unplaced = set(self.settings.addresses)
        for parents in parent.connections:
            first = member_at(parents.members.listed[0].address)
            connection = Connection(Members(first, self.settings, self.watchdog))
            connection.name = parents.name
            connection.members.inherit(parents.members)
            self.connections.append(connection)
            unplaced -= {member.address for member in connection.members.listed}
        self._latecomers = [Latecomer(member_at(each), self.connections) for each in unplaced]
        return self.describe()

    def _check_roster(self, answers: list[pb.DescribeResponse]) -> None:
        found = [
            (connection.addresses, answer)
            for connection, answer in zip(self.connections, answers, strict=True)
        ]
        check_unmixed(found)
        check_whole(found)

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
                    if isinstance(error, Unavailable) and not isinstance(error, _ANSWERS):
                        timeout = min(timeout, _SECONDS_AFTER_A_TIMEOUT)
        finally:
            _cancel(calls)
        return outcomes


def _check_protocol(connection: Connection, shard: pb.DescribeResponse) -> None:
    if shard.protocol < PROTOCOL:
        raise InvalidArgument(
            f"{connection.label} speaks protocol {shard.protocol}, but this client needs "
            f"{PROTOCOL}; upgrade the shards first, since they go on serving older clients"
        )


def _cancel(calls: Mapping[int, Call]) -> None:
    for call in calls.values():
        call.cancel()
