"""Requests of every kind to a shard process that has a data folder.

Each tape gets new tables and sends them many requests, most of them mutated. Every request must be
answered, never with INTERNAL, and only a change that was accepted may alter a table. Now and then
the shard is killed or stopped, and must come back with the same tables, of all the tapes since.
"""

import contextlib
import itertools
import re
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from embank_protos.v1 import move_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble, parse
from embank_protos.wire.grpc_options import CHANNEL_OPTIONS, SERVICE
from tests.fuzz.mutations import mutate_bytes, mutate_call
from tests.fuzz.valid_requests import SHARDS, SHORT_WAIT, Requests
from tests.fuzz.verdicts import Unclear
from tests.harness.processes import Shards

_REQUESTS_A_TAPE = 40
_TAPES_A_START = 6
_ANSWER_SECONDS = 60
_FLAGS = ("--memory-limit=32MiB", "--max-call-bytes=4MiB", "--row-cache=400B", "--threads=1")
_MOST_RESIDENT = 1 << 30
_MOST_ROWS_COMPARED = 64
_SMALL_TABLE_BYTES = 64 << 10
_FIRST_ID = 0x1234_5678_9ABC  # Far from the numbers that mutations make up.
# shard.proto says that a change may stand after these.
_KEPT = ("OK", "STEP_TIMEOUT", "DROPPED_MEANWHILE")


class _FirstShard(Shards):
    """Shard 0 of a larger cluster, so that it can be sent ids that are not its own."""

    def __init__(self, folder):
        super().__init__(1, [f"--data-dir={folder}", f"--shards={SHARDS}", *_FLAGS])


class _Target:
    def __init__(self, shard, outcomes):
        self._shard = shard
        self._outcomes = outcomes
        self._tapes = 0
        self._numbers = itertools.count(1)
        self._connect()

    def run(self, choices):
        has_restarted = self._tapes > 0 and self._tapes % _TAPES_A_START == 0
        self._tapes += 1
        try:
            if has_restarted:
                self.restart(kill=not choices.one_in(3))
            self._tidy(keep_small_tables=not has_restarted)
            self._send_many(choices)
        except Exception:
            self._start_again(kill=True)  # A shard that has failed takes no more changes.
            raise

    def restart(self, kill):
        before = self._contents()
        self._start_again(kill)
        assert self._contents() == before, "the tables differ after a restart"

    def _start_again(self, kill):
        self._channel.close()
        if kill:
            self._shard.kill(0)
        else:
            assert self._shard.stop(0) == 0
        self._shard.addresses[0] = "127.0.0.1:0"
        self._shard.start(0)
        self._connect()

    def _connect(self):
        self._channel = grpc.insecure_channel(self._shard.addresses[0], CHANNEL_OPTIONS)

    def _register(self):
        self._client = self._valid(pb.ChangeRequest(register=pb.Register()))[0].client

    def _tidy(self, keep_small_tables):
        """Make room for a tape's tables."""
        self._register()
        self._abort_move()
        for info in self._tables():
            if not keep_small_tables or info.bytes > _SMALL_TABLE_BYTES:
                drop = pb.ChangeRequest(drop_table=pb.DropTable(table=info.id))
                self._valid(self._numbered(drop))

    def _abort_move(self, unless=None):
        """A frozen shard shows no rows."""
        move = self._describe().move
        if move.phase and move.phase != unless:
            self._register()
            abort = move_pb2.Move(step=move_pb2.Move.STEP_ABORT, id=move.id)
            self._valid(self._numbered(pb.ChangeRequest(move=abort)))

    def _send_many(self, choices):
        older = {info.id for info in self._tables()}
        requests = Requests(choices, _FIRST_ID + 1000 * self._tapes)
        for call in requests.setup():
            self._valid(self._numbered(call.request), call.payload)
        for id in list(requests.specs)[:-1:2]:
            query = pb.Query(table=id, kind=pb.QUERY_KIND_ROUND)
            response, _ = self._valid(pb.LookupRequest(protocol=1, queries=[query]))
            requests.cursors[id] = response.results[0].cursor
        contents = self._contents(older)
        for _ in range(_REQUESTS_A_TAPE):
            call = requests.any()
            request = self._numbered(call.request)
            outcome = self._send_mutated(choices, request, call.payload)
            self._outcomes[outcome] += 1
            if isinstance(request, pb.ChangeRequest) and request.HasField("move"):
                self._abort_move(unless=move_pb2.MOVE_PHASE_COPYING)
            before, contents = contents, self._contents(older)
            if not isinstance(request, pb.ChangeRequest) or outcome not in _KEPT:
                assert contents == before, f"after {outcome}, the tables differ:\n{request}"
            elif request.client == self._client and request.number > next(self._numbers):
                self._register()  # The client's next numbers would be refused as old.
        self._check_memory()

    def _send_mutated(self, choices, request, payload):
        for _ in range(choices.pick((1, 1, 1, 0, 2, 3))):
            payload = mutate_call(choices, request, payload)
        has_payload = hasattr(request, "payload")
        streamed = has_payload and choices.one_in(2)
        rest = []
        if has_payload:
            request.payload = payload
        if streamed and payload and not request.payload_size and choices.one_in(2):
            cut = choices.below(len(payload))
            request.payload_size = len(payload)
            request.payload = payload[:cut]
            rest = [type(request)(payload=payload[cut:]).SerializeToString()]
        frames = [request.SerializeToString(deterministic=True), *rest]
        if choices.one_in(10):
            at = choices.below(len(frames))
            frames[at] = mutate_bytes(choices, frames[at])
        frames[0] = _without_long_waits(type(request), frames[0])
        outcome, text, _ = self._call(type(request), frames, streamed)
        if outcome in ("INTERNAL", "UNSPECIFIED", "UNAVAILABLE") or not (text or outcome == "OK"):
            raise Unclear(f"{outcome}: {text}", f"for {request!s:.3000}")
        if outcome.startswith("gRPC"):
            raise Unclear(f"{outcome}: {text}", f"for {frames[0]!r:.300}")
        return outcome

    def _call(self, kind, frames, streamed):
        """The reason or "OK", its text, and the messages of the answer."""
        name = kind.__name__.removesuffix("Request")
        try:
            if not streamed:
                call = self._channel.unary_unary(f"/{SERVICE}/{name}")
                return "OK", "", [call(frames[0], timeout=_ANSWER_SECONDS)]
            call = self._channel.stream_stream(f"/{SERVICE}/{name}Stream")
            answers = list(call(iter(frames), timeout=_ANSWER_SECONDS))
        except grpc.RpcError as error:
            reason = dict(error.trailing_metadata() or ()).get("embank-reason")
            outcome = reason.removeprefix("REASON_") if reason else f"gRPC {error.code().name}"
            return outcome, error.details(), []
        response = getattr(pb, f"{name}Response").FromString(answers[0])
        if not response.HasField("failure"):
            return "OK", "", answers
        reason = pb.Reason.Name(response.failure.reason).removeprefix("REASON_")
        return reason, response.failure.message, answers

    def _valid(self, request, payload=b""):
        request.payload = payload
        outcome, text, answers = self._call(type(request), [request.SerializeToString()], False)
        assert outcome == "OK", f"a valid request got {outcome}: {text}"
        kind = getattr(pb, type(request).__name__.replace("Request", "Response"))
        response, first = parse(kind, answers[0])
        return response, assemble(response, first, bytes)

    def _numbered(self, request):
        if isinstance(request, pb.ChangeRequest):
            request.client = self._client
            request.number = next(self._numbers)
        return request

    def _tables(self):
        return self._describe().tables

    def _describe(self):
        request = pb.DescribeRequest(all_tables=True, protocol=1).SerializeToString()
        outcome, text, answers = self._call(pb.DescribeRequest, [request], False)
        assert outcome == "OK", f"Describe got {outcome}: {text}"
        return pb.DescribeResponse.FromString(answers[0])

    def _contents(self, unread=()):
        """Each table's description, and its rows and slots unless its id is in `unread`."""
        # Rows that expire soon go by themselves.
        tables = [info for info in self._tables() if not 0 < info.spec.expire_after < 1e6]
        request = pb.LookupRequest(protocol=1)
        for info in tables:
            info.bytes = 0  # A refused change may leave a table with more room.
            is_readable = info.stage == table_pb2.STAGE_READY and info.spec.dim <= 256
            if is_readable and info.id not in unread:
                scan = {"count": _MOST_ROWS_COMPARED, "with_state": True}
                request.queries.add(table=info.id, kind=pb.QUERY_KIND_SCAN, **scan)
        described = [info.SerializeToString(deterministic=True) for info in tables]
        return described, bytes(self._valid(request)[1])

    def _check_memory(self):
        status = Path(f"/proc/{self._shard.processes[0].pid}/status")
        if status.exists() and (peak := re.search(r"VmHWM:\s*(\d+)", status.read_text())):
            assert 1024 * int(peak[1]) < _MOST_RESIDENT, f"the shard took {peak[1]} KiB"


def _without_long_waits(kind, frame):
    """A long timeout is valid, but waiting for it would look like a hang."""
    if kind is not pb.ChangeRequest:
        return frame
    try:
        request = kind.FromString(frame)
    except DecodeError:
        return frame
    for sync in (request.create_table.mode.synchronous, request.set_mode.mode.synchronous):
        if SHORT_WAIT < sync.timeout_seconds < float("inf"):
            sync.timeout_seconds = SHORT_WAIT
            return request.SerializeToString(deterministic=True)
    return frame


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    with _FirstShard(scratch / "data") as shard:
        target = _Target(shard, outcomes)
        yield target.run
        target.restart(kill=True)
        target.restart(kill=False)
