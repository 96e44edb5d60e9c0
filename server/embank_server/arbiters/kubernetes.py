"""An annotation of a Kubernetes Lease as the register.

A swap reads the Lease, compares, and puts it back with the `uid` and `resourceVersion` that it
read, so the API server refuses it if the Lease has changed or gone meanwhile. Without the `uid`,
an update of a deleted Lease would create it again. Each swap also writes a random annotation,
because an update that changes nothing keeps the `resourceVersion`, and would fence nobody.

A missing Lease is created by an update too. RBAC can limit that to one name, unlike a POST.
"""

import hashlib
import json
import queue
import re
import secrets
import time
from pathlib import Path
from typing import Any

from embank_kernels.errors import Unavailable
from embank_server.arbiters.base import Entry
from embank_server.arbiters.endpoint import Answer, Endpoint, Exchange, Request, next_finished

_RECORD = "embank/record"
_SWAP = "embank/swap"
_Lease = dict[str, Any]


class LeaseArbiter:
    def __init__(self, endpoint: Endpoint, token_file: Path, namespace: str, name: str) -> None:
        self._endpoint = endpoint
        self._token_file = token_file
        self._name = name
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"
        self.label = f"kubernetes://{namespace}/{name}"

    def read(self, timeout: float) -> Entry:
        return _entry(self._get(time.monotonic() + timeout))

    def swap(self, version: str, text: str, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        # A conflict may come from a change to something else, such as a label.
        while _entry(lease := self._get(deadline)).version == version:
            metadata = lease["metadata"]
            metadata.setdefault("annotations", {}).update(
                {_RECORD: text, _SWAP: secrets.token_hex(12)}
            )
            answer = self._call("PUT", lease, deadline)
            if answer.status in (200, 201) and _is_lease(answer.body):
                return True
            if not _is_conflict(answer):
                raise self._refusal(answer)
        return False

    def _get(self, deadline: float) -> _Lease:
        """The Lease, or an empty one without a `uid` if there is none."""
        answer = self._call("GET", None, deadline)
        if answer.status == 200 and _is_lease(answer.body):
            return answer.body
        if answer.status == 404 and _details(answer).get("kind") == "leases":
            metadata = {"name": self._name}
            return {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        raise self._refusal(answer)

    def _call(self, method: str, body: _Lease | None, deadline: float) -> Answer:
        request = Request(method, self._path, {"Authorization": f"Bearer {self._token()}"}, body)
        finished: queue.SimpleQueue[Exchange] = queue.SimpleQueue()
        exchange = Exchange(self._endpoint, request, deadline, finished)
        try:
            if next_finished(finished, deadline) and exchange.answer:
                return exchange.answer
            raise self._unusable(f"{self._endpoint.address}: {exchange.failure}")
        finally:
            exchange.abandon()

    def _token(self) -> str:
        """Read each time, since the kubelet replaces it."""
        try:
            token = self._token_file.read_bytes().strip()
        except OSError as error:
            raise self._unusable(str(error)) from None
        if not re.fullmatch(rb"[!-~]+", token):
            raise self._unusable(f"{self._token_file} must hold a token, on one line")
        return token.decode()

    def _refusal(self, answer: Answer) -> Unavailable:
        if answer.status == 401:
            return self._unusable(f"{answer}; the token in {self._token_file} is not accepted")
        if answer.status == 403:
            return self._unusable(
                f"{answer}; the pod's service account needs a Role with the verbs get, update and "
                f"create on the Lease {self._name}, in the API group coordination.k8s.io"
            )
        if "message" not in answer.body:
            return self._unusable(f"{answer}, which is not an answer of a Kubernetes API server")
        return self._unusable(str(answer))

    def _unusable(self, reason: str) -> Unavailable:
        return Unavailable(f"the arbiter {self.label} cannot be used ({reason})")


def _entry(lease: _Lease) -> Entry:
    """The version ignores changes that others make to the rest of the Lease, as Helm does."""
    metadata = lease["metadata"]
    annotations = metadata.get("annotations", {})
    if _RECORD not in annotations:
        return Entry("", None)
    identity = json.dumps([metadata["uid"], annotations.get(_SWAP), annotations[_RECORD]])
    return Entry(hashlib.sha256(identity.encode()).hexdigest()[:32], annotations[_RECORD])


def _is_lease(body: dict[str, Any]) -> bool:
    metadata = body.get("metadata")
    if body.get("kind") != "Lease" or not isinstance(metadata, dict):
        return False
    annotations = metadata.get("annotations", {})
    return (
        metadata.keys() >= {"uid", "resourceVersion"}
        and isinstance(annotations, dict)
        and isinstance(annotations.get(_RECORD, ""), str)
    )


def _is_conflict(answer: Answer) -> bool:
    """An update that was meant to create the Lease, but finds one, lacks a `resourceVersion`."""
    causes = str(_details(answer).get("causes"))
    return answer.status == 409 or (answer.status == 422 and "metadata.resourceVersion" in causes)


def _details(answer: Answer) -> dict[str, Any]:
    details = answer.body.get("details")
    return details if isinstance(details, dict) else {}
