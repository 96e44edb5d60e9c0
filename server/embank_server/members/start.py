"""Choosing a process's role from its flags."""

from embank_kernels.errors import InvalidArgument
from embank_server.arbiters.base import Arbiter
from embank_server.config import Config, check_needed_flags
from embank_server.members.identity import Identity
from embank_server.members.link import Connect
from embank_server.members.paired import Paired
from embank_server.members.replica import Replica
from embank_server.members.role import Role
from embank_server.members.sole import Sole


def check_member_flags(config: Config) -> None:
    """Refuse flags that would have no effect, since each promises something."""
    check_needed_flags(
        ("--peer", config.peer, "--data-dir", config.data_dir),
        ("--replica-of", config.replica_of, "--data-dir", config.data_dir),
        ("--arbiter", config.arbiter, "--peer", config.peer),
        ("--alone wait", config.alone == "wait", "--peer", config.peer),
        ("--arbiter-ca", config.arbiter_ca, "--arbiter", config.arbiter),
        ("--arbiter-cert", config.arbiter_cert, "--arbiter", config.arbiter),
        ("--arbiter-key", config.arbiter_key, "--arbiter", config.arbiter),
        ("--peer-ca", config.peer_ca, "--data-dir", config.data_dir),
        ("--peer-name", config.peer_name, "--data-dir", config.data_dir),
    )
    if config.peer and config.replica_of:
        raise InvalidArgument("a replica never leads, so --replica-of cannot go with --peer")
    if config.peer and config.peer in (config.listen, config.advertise):
        raise InvalidArgument(f"--peer is {config.peer}, but that is this member's own address")


def role_for(identity: Identity, connect: Connect, arbiter: Arbiter | None) -> Role:
    config = identity.config
    if config.peer:
        return Paired(identity, connect(str(config.peer)), arbiter)
    if config.replica_of:
        return Replica(identity, connect)
    return Sole(identity)
