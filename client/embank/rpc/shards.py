"""The shards as one whole: who they are, and calls to several at once."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from embank.rpc.call import Call, Method, Reply
from embank.rpc.connection import Connection
from embank.rpc.deadline import CURRENT
from embank.rpc.member import Member, forwards, serves
from embank.rpc.members import Members
from embank.rpc.outage import OtherCluster
from embank.rpc.roll_call import Latecomer, RollCall
from embank.rpc.roster import check_unmixed, check_whole
from embank.rpc.settings import Settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, NotFound, OutcomeUnknown, Unavailable
from embank_protos.codecs.sites import RETIRED_PHASES, site_text
from embank_protos.codecs.status import MemberMissing, Moved
from embank_protos.limits import check_call_bytes
from embank_protos.v1 import move_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import PROTOCOL
from embank_protos.wire.payload import PayloadWriter

Requests = Mapping[int, tuple[Any, PayloadWriter]]  # By shard.
_SECONDS_AFTER_A_TIMEOUT = 0.5
# These are kinds of `Unavailable`, but the shard did answer, so no timeout was spent.
_ANSWERS = (OutcomeUnknown, MemberMissing, Moved)
_Follow = Callable[["Cluster", move_pb2.MoveState], None]


class Forwarded(Moved):
    """`move` is the old shard's, and says where the tables are."""

    move = move_pb2.MoveState()


class Cluster:
    """Making one waits for the shards, and checks that they are one whole cluster.

    Its connections end with the watchdog. Making or calling one whose tables have moved raises
    `Forwarded`, after `follow`.
    """

    def __init__(
        self,
        settings: Settings,
        watchdog: Watchdog,
        parent: "Cluster | None" = None,
        move: int = 0,
    ) -> None:
        """In a forked child, `parent` tells which shard belongs at each address.

        `embank reshard` passes the id of its `move`. Shards answer such a client in any phase of
        the move, and do not forward it.
        """
        self.settings = settings
        self.watchdog = watchdog
        self.connections: list[Connection] = []  # By shard.
        self.moved_by: move_pb2.MoveState | None = None
        # A weak reference to the function that follows a move. `Whereabouts` sets it.
        self.follow: Callable[[], _Follow | None] = lambda: None
        self._move = move
        # Keeps them alive: the watchdog's references are weak.
        self._latecomers: list[Latecomer] = []
        found = self._inherit(parent) if parent else self._connect()
        self._check_roster(found)
        for shard in found:
            _check_protocol(self.connections[shard.shard], shard)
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
                shard=number, shards=self.size, cluster=name, move=self._move
            )

    def check_is_at(self, site: move_pb2.Site) -> None:
        """Refuse another cluster. Its next calls also check that it has the site's marks."""
        if (self.name, self.size) != (site.cluster, len(site.shards)):
            raise OtherCluster(
                f"the tables have moved to {site_text(site)}, but another cluster answers there. "
                "Either the addresses lead to the wrong servers, or those have lost their data"
            )
        for connection, shard in zip(self.connections, site.shards, strict=True):
            connection.seen = shard.position, shard.epoch

    def rest(self) -> None:
        """Close the idle streams of a former cluster, each of which holds a shard's thread."""
        self._latecomers = []
        for connection in self.connections:
            connection.streams.close_idle()

    def forward(self, shard: int) -> NoReturn:
        """After `shard` has answered `Moved`: ask where to, follow, and raise `Forwarded`."""
        if self.moved_by is None:
            request = pb.DescribeRequest(any_role=True)
            answer = self.connections[shard].describe_within(request, self.settings.timeout)
            if answer.move.phase not in RETIRED_PHASES:
                label = self.connections[shard].label
                raise Unavailable(f"{label} said that the tables have moved, but not where to")
            self.moved_by = answer.move
        self._raise_forwarded(self.moved_by)

    def _raise_forwarded(self, move: move_pb2.MoveState) -> NoReturn:
        if follow := self.follow():
            follow(self, move)
        error = Forwarded(f"the tables have moved to {site_text(move.targets)}; call again")
        error.move = move
        raise error from None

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
        roll_call = RollCall(self.settings, self.watchdog, follows_moves=not self._move)
        is_one_cluster = len({answer.cluster for answer in roll_call.answers}) == 1
        if is_one_cluster and not self._move:
            for answer in filter(forwards, roll_call.answers):
                self._raise_forwarded(answer.move)
        pairs = list(zip(roll_call.connections, roll_call.answers, strict=True))
        pairs.sort(key=lambda pair: pair[1].shard)
        self.connections = [connection for connection, _ in pairs]
        self._check_roster([answer for _, answer in pairs])
        for connection, answer in pairs:
            connection.name = f"shard {answer.shard} of {answer.shards}"
            connection.members.addressee = pb.Addressee(
                shard=answer.shard, shards=answer.shards, move=self._move
            )
        self._latecomers = [Latecomer(each, self.connections) for each in roll_call.latecomers]
        found = []
        for shard, (connection, answer) in enumerate(pairs):
            if serves(answer.standing):
                connection.note(answer.mark)
                found.append(answer)
            else:
                found.append(self._describe_one(shard, pb.DescribeRequest(), deadline))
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
        found = self.describe()
        for connection, parents in zip(self.connections, parent.connections, strict=True):
            connection.seen = parents.seen
        return found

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
            self._describe_one(
                shard, pb.DescribeRequest(name=name, all_tables=all_tables), deadline
            )
            for shard in range(len(self.connections))
        ]

    def _describe_one(
        self, shard: int, request: pb.DescribeRequest, deadline: float
    ) -> pb.DescribeResponse:
        try:
            return self.connections[shard].describe_within(request, deadline - self.watchdog.time)
        except Moved:
            self.forward(shard)

    def start(self, method: Method, requests: Requests) -> dict[int, Call]:
        """Send to all the shards at once."""
        for shard, (_, payload) in requests.items():
            if shard >= self.size:  # Another thread has followed a move since it was routed.
                if self.moved_by:
                    self._raise_forwarded(self.moved_by)
                raise NotFound("the table has moved to other shards")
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
            asked = [self.connections[shard] for shard in sorted(requests) if shard < self.size]
            labels = " and ".join(connection.label for connection in asked[:8])
            raise own.error(f"this process did not have its request to {labels} ready")
        calls = self.start(method, requests)
        replies = {}
        try:
            for shard, call in calls.items():
                replies[shard] = call.reply(self.settings.timeout, own)
        except Moved:
            _cancel(calls)
            self.forward(shard)
        finally:
            _cancel(calls)
        return replies

    def outcomes(self, calls: Mapping[int, Call], timeout: float) -> dict[int, Reply | Error]:
        """Wait for every call, and return its reply or its error.

        After one shard has timed out, the others get only a moment more, so that several silent
        shards cost one timeout in all.
        """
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
