"""Start a shard, serve until a signal comes, drain and stop."""

import json
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence

from embank_kernels.backends import open_device
from embank_kernels.errors import Error
from embank_protos.codecs import status
from embank_protos.limits import size_text
from embank_server.arbiters import open_arbiter
from embank_server.config import Address, Config, metrics_address, parse_config
from embank_server.disk.durability import Durability
from embank_server.disk.recovery import Interrupted
from embank_server.logging_setup import configure_events
from embank_server.members.identity import Identity
from embank_server.members.start import check_member_flags, role_for
from embank_server.metrics.collector import Metrics
from embank_server.process import allow_many_connections, allow_many_threads, keep_freed_buffers
from embank_server.rpc.auth import read_token_digest
from embank_server.rpc.decision import Decision
from embank_server.rpc.links import Links
from embank_server.rpc.server import Server
from embank_server.rpc.service import Service
from embank_server.shard import Shard
from embank_server.state.memory_rule import MemoryRule
from embank_server.state.residue import Residue
from embank_server.state.state import State

_CHORE_SECONDS = 0.1
_logger = logging.getLogger("embank_server")


def main(arguments: Sequence[str] | None = None) -> None:
    config = parse_config(arguments, os.environ)
    configure_events(config)
    keep_freed_buffers()
    allow_many_connections()
    allow_many_threads()
    try:
        _run(config)
    except Error as error:
        if config.parent:
            print(json.dumps({"error": str(error), "code": status.code_of(error)}), flush=True)
        else:
            _logger.error("%s", error)
        sys.exit(1)


def _run(config: Config) -> None:
    # A handler may run inside any lock, or as Python exits, so it takes none and starts no thread.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))

    def stopping() -> bool:
        return bool(signals) or config.parent not in (None, os.getppid())

    check_member_flags(config)
    arbiter = open_arbiter(config) if config.arbiter else None
    shard = Shard(State(config, open_device(config.device, config.threads)))
    _warn_of_no_room(shard.state.memory.rule)
    Residue(shard.state.memory).start()
    metrics = Metrics(shard)
    service = Service(shard, metrics)
    server = Server(config, service)
    disk = None
    try:
        metrics.recovering = config.data_dir is not None
        shard.metrics_address = str(metrics.serve(metrics_address(config)))
        if config.data_dir:
            disk = Durability(shard, config.data_dir, stopping)
            disk.start()
            identity = Identity(shard, disk, server.address)
            links = Links(config)
            service.role = role_for(identity, links.connect, arbiter)
            shard.state.move.read_token = read_token_digest(config)
            Decision(shard, links).start()
        metrics.watch(service.role.standing, service.role.counts)
        metrics.recovering = False
        server.accept()
        service.role.start()
        _announce(config, server.address, shard.metrics_address)
        while not stopping():
            shard.expire_rows()
            service.role.check_alive()
            server.report_health()
            time.sleep(_CHORE_SECONDS)
        service.role.step_aside()
    except Interrupted:
        _logger.info("recovery was stopped; the next start begins it again")
    finally:
        server.drain()
        service.role.close()
        if disk:
            disk.close()
    _logger.info("shard %d has stopped", config.shard)


def _warn_of_no_room(rule: MemoryRule) -> None:
    if rule.most_trainers() < 1:
        _logger.warning(
            "--memory-limit is %s of the %s that there is, which leaves too little for the shard "
            "and its calls; it may be killed as its tables fill. See Memory in docs/operations.md",
            size_text(rule.limit),
            size_text(rule.host_bytes),
        )


def _announce(config: Config, address: Address, metrics_at: str) -> None:
    url = f"http://{metrics_at}/metrics"
    _logger.info(
        "shard %d of %d serves on %s, metrics at %s", config.shard, config.shards, address, url
    )
    if config.parent:
        print(json.dumps({"address": str(address), "metrics_url": url}), flush=True)


if __name__ == "__main__":
    main()
