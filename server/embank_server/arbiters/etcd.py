"""A key in etcd as the register, through etcd's JSON gateway.

A call starts at the endpoint that answered last. If that fails, or is silent for its share of the
timeout, the next is asked as well, and the first answer counts. Copies of a swap compare the same
revision, so at most one is stored. A copy that is refused may have lost to another copy, so a swap
gives False only if every copy that was sent was refused.
"""

import base64
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from embank_kernels.errors import Unavailable
from embank_server.arbiters.base import Entry
from embank_server.arbiters.endpoint import Endpoint, Exchange, Request, next_finished

# An endpoint that is cut off from its cluster then refuses at once.
_HEADERS = {"Grpc-Metadata-Hasleader": "true"}
_Result = TypeVar("_Result")


class EtcdArbiter:
    def __init__(self, endpoints: Sequence[Endpoint], key: str) -> None:
        self._endpoints = list(endpoints)  # In the order in which they are asked.
        self._key = _encoded(key)
        self.label = f"etcd://{','.join(str(endpoint.address) for endpoint in endpoints)}{key}"

    def read(self, timeout: float) -> Entry:
        return self._call("range", {"key": self._key}, _entry, timeout)

    def swap(self, version: str, text: str, timeout: float) -> bool:
        revision, _, value = version.partition(":")
        compare = [{"key": self._key, "target": "MOD", "mod_revision": revision or "0"}]
        if version:
            compare.append({"key": self._key, "target": "VALUE", "value": value})
        put = {"request_put": {"key": self._key, "value": _encoded(text)}}
        return self._call("txn", {"compare": compare, "success": [put]}, _succeeded, timeout)

    def _call(
        self,
        method: str,
        body: dict[str, Any],
        decode: Callable[[dict[str, Any]], _Result],
        timeout: float,
    ) -> _Result:
        request = Request("POST", f"/v3/kv/{method}", _HEADERS, body)
        started: list[Exchange] = []
        refused: list[Exchange] = []
        try:
            for exchange in self._ask_in_turn(request, timeout, started):
                result = _decoded(exchange, decode)
                if result is None:
                    continue
                self._endpoints.remove(exchange.endpoint)
                self._endpoints.insert(0, exchange.endpoint)
                if result is not False:
                    return result
                refused.append(exchange)
                if all(other in refused or other.withdraw() for other in started):
                    return result
        finally:
            for exchange in started:
                exchange.abandon()
        if refused:
            raise Unavailable(f"the arbiter {self.label} lost an answer, so a swap may be stored")
        failures = "; ".join(f"{each.endpoint.address}: {each.failure}" for each in started)
        raise Unavailable(f"the arbiter {self.label} cannot be used ({failures})")

    def _ask_in_turn(
        self, request: Request, timeout: float, started: list[Exchange]
    ) -> Iterator[Exchange]:
        """Gives each exchange as it ends, until all have or the time is up."""
        deadline = time.monotonic() + timeout
        finished: queue.SimpleQueue[Exchange] = queue.SimpleQueue()
        unasked = list(self._endpoints)
        running = 0
        while (unasked or running) and (now := time.monotonic()) < deadline:
            share = (deadline - now) / max(len(unasked), 1)
            if unasked:
                started.append(Exchange(unasked.pop(0), request, deadline, finished))
                running += 1
            if exchange := next_finished(finished, now + share):
                running -= 1
                yield exchange


def _decoded(exchange: Exchange, decode: Callable[[dict[str, Any]], _Result]) -> _Result | None:
    """An exchange's result, or `None` if it failed. Its `failure` then says why."""
    answer = exchange.answer
    if answer is None:
        return None
    try:
        if answer.status == 200 and answer.body["header"]["revision"]:
            return decode(answer.body)
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    exchange.failure = str(answer)
    if "message" not in answer.body:
        exchange.failure += ", which is not an answer of the JSON gateway of etcd 3.4 or later"
    return None


def _entry(body: dict[str, Any]) -> Entry:
    if "kvs" not in body:
        return Entry("", None)
    (stored,) = body["kvs"]
    value = stored.get("value", "")
    # Revisions start again if etcd loses its data, so the value is part of the version.
    version = f"{int(stored['mod_revision'])}:{value}"
    return Entry(version, base64.b64decode(value).decode(errors="replace"))


def _succeeded(body: dict[str, Any]) -> bool:
    return body.get("succeeded") is True


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
