"""`embank promote`: make one of a shard's two members its leader."""

import contextlib
import time
from typing import Annotated

import typer
from google.protobuf.message import DecodeError

from embank.rpc.channel import Ended
from embank.rpc.connection import Connection
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from embank_kernels.errors import Error, InvalidArgument, Unavailable, about
from embank_protos.codecs import status
from embank_protos.v1 import members_pb2, shard_pb2

_PROMOTE = "/embank.v1.MemberService/Promote"
_GREETING_SECONDS = 1.0


def promote(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS", show_default=False, help="The member's HOST:PORT.")
    ],
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Lead though the other member cannot be asked. Stop that one first, for good.",
        ),
    ] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="Wait for it to serve.")] = 60,
) -> None:
    """Make a standby the leader, or a leader whose standby is gone the sole leader."""
    settings = read_settings(address, timeout, None, None, None)
    if len(settings.addresses) > 1:
        raise InvalidArgument(f"ADDRESS is {address!r}, but must be that of one member")
    watchdog = Watchdog(settings.timeout)
    try:
        connection = Connection.to_process(settings.addresses[0], settings, watchdog)
        answer = _promote(connection, force)
    finally:
        watchdog.stop()
    typer.echo(f"{settings.addresses[0]} leads in term {answer.standing.term}.")
    if answer.message:
        typer.echo(answer.message)


def _promote(connection: Connection, force: bool) -> members_pb2.PromoteResponse:
    """It is sent once. A second would make a member that has just taken over the sole leader."""
    member = connection.members.current
    deadline = time.monotonic() + connection.timeout
    _greet(connection)
    request = members_pb2.PromoteRequest(force=force).SerializeToString()
    inbox = member.channel.ask(_PROMOTE, request, max(deadline - time.monotonic(), 1.0))
    try:
        return members_pb2.PromoteResponse.FromString(member.channel.receive(inbox))
    except Ended as failure:
        raise about(member.address, _error_of(failure, connection.timeout)) from None
    except DecodeError:
        raise InvalidArgument(f"{member.address}: its answer is not a PromoteResponse") from None


def _greet(connection: Connection) -> None:
    """Find out what `connect` would about TLS and the token."""
    seconds = min(connection.timeout, _GREETING_SECONDS)
    # A leader that waits for its standby may answer nothing but Promote.
    with contextlib.suppress(Unavailable):
        connection.describe_within(shard_pb2.DescribeRequest(any_role=True), seconds)


def _error_of(failure: Ended, timeout: float) -> Error:
    if failure.code == "UNIMPLEMENTED":
        return InvalidArgument("it has no peer, so there is nothing to promote; see --peer")
    if failure.is_silence:
        return Unavailable(
            f"it gave no answer in {timeout:g} s, and may yet lead; see `embank status`"
        )
    return status.from_code(failure.code, failure.details)
