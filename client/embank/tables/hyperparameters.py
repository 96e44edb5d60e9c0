"""Changing the hyperparameters of any number of tables, in one message to each shard."""

import warnings
from collections.abc import Mapping

from embank.changes.delivery import Delivery, to_each
from embank.session import Session
from embank.sharding.following import following_loads
from embank.sharding.table_ref import TableRef
from embank_kernels.optim.rule import Hyperparameter
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.v1 import rule_pb2
from embank_protos.v1 import shard_pb2 as pb

Changes = Mapping[TableRef, Mapping[str, Hyperparameter]]


def change_hyperparameters(session: Session, changes: Changes, stacklevel: int) -> None:
    """A shard makes all the changes or none. The values are as `Rule.typed` gives them.

    `stacklevel` is that of a warning, counted from the caller.
    """

    def send() -> None:
        with session.queue.turn() as sequence:
            session.queue.check_no_backlog()  # It must not overtake a push on some shards.
            Delivery(sequence, to_each(range(sequence.cluster.size), _request(changes))).send()

    following_loads(changes, send)
    _warn_of_unused(changes, stacklevel + 1)


def _request(changes: Changes) -> pb.ChangeRequest:
    request = pb.ChangeRequest()
    messages = request.set_many_hyperparameters.tables
    # A scheduler gives most tables the same values, so each set of them is encoded once.
    encoded: dict[tuple[tuple[str, Hyperparameter], ...], list[rule_pb2.Hyperparameter]] = {}
    for table, values in changes.items():
        key = tuple(values.items())
        if key not in encoded:
            encoded[key] = encode_hyperparameters(values)
        messages.add(table=table.id, values=encoded[key])
    if len(messages) == 1:
        return pb.ChangeRequest(set_hyperparameters=messages[0])
    return request


def _warn_of_unused(changes: Changes, stacklevel: int) -> None:
    for table, values in changes.items():
        rule = table.spec.rule
        for name, value in values.items():
            if rule and name not in rule.in_use and value != rule.hyperparameters[name]:
                warnings.warn(
                    f"{table.spec.label}: changing {name} has no effect, because {rule.name} read "
                    "it only when the table was created; its updates depend on "
                    f"{', '.join(rule.in_use)}",
                    stacklevel=stacklevel + 1,
                )
