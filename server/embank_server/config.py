"""The flags of `embank-server`. Each is also a variable: `--data-dir` is `EMBANK_DATA_DIR`."""

import argparse
import functools
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeAlias

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import (
    Address,
    Share,
    read_address,
    read_addresses,
    read_boolean,
    read_choice,
    read_count,
    read_path,
    read_size,
    read_size_or_share,
    split_switches,
    unquoted,
    unquoted_path,
)
from embank_protos import limits

__all__ = ["Address", "Config", "Share", "check_needed_flags", "metrics_address", "parse_config"]

_MOST_DEFAULT_THREADS = 8
_METRICS_PORT_OFFSET = 2400  # 7070 gives 9470, and shards on one machine do not collide.
_PORT_LEFT_OUT = -1
_LEAST_SECONDS, _MOST_SECONDS = 0.1, 86_400

_Reader: TypeAlias = Callable[[str, str], object]  # Given the flag's name and its text.


def _count(low: int, high: int) -> _Reader:
    return functools.partial(read_count, low=low, high=high)


def _address(default_port: int | None) -> _Reader:
    return functools.partial(read_address, default_port=default_port)


def _verbatim(_: str, text: str) -> str:
    return text


def _device(_: str, text: str) -> str:
    return unquoted(text).lower()


def _log_format(name: str, text: str) -> str:
    return read_choice(name, text, ("text", "json"))


def _unquoted(_: str, text: str) -> str:
    return unquoted(text)


def _alone(name: str, text: str) -> str:
    return read_choice(name, text, ("continue", "wait"))


def _seconds(name: str, text: str) -> float:
    try:
        seconds = float(unquoted(text).removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not _LEAST_SECONDS <= seconds <= _MOST_SECONDS:
        raise InvalidArgument(
            f"{name} is {text!r}, but must be {_LEAST_SECONDS} to {_MOST_SECONDS} seconds"
        )
    return seconds


def _addresses(name: str, text: str) -> tuple[Address, ...]:
    return tuple(read_addresses(name, text))


def _flag(read: _Reader, default: str | None, description: str) -> Any:
    """A field of `Config`. Its default is written as a user would write it."""
    metadata = {"read": read, "text": default, "help": description}
    value = None if default is None else read("the default", default)
    return field(default=value, metadata=metadata)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def _default_threads() -> str:
    return str(min(usable_cores(), _MOST_DEFAULT_THREADS))


@dataclass(frozen=True)
class Config:
    shard: int = _flag(_count(0, limits.MAX_SHARDS - 1), "0", "this shard's number, from 0")
    shards: int = _flag(_count(1, limits.MAX_SHARDS), "1", "the number of shards in the cluster")
    cluster: str = _flag(_verbatim, "", "a name that tells this cluster's shards from another's")
    listen: Address = _flag(read_address, "127.0.0.1:7070", "for gRPC; port 0 takes a free one")
    metrics_listen: Address | None = _flag(
        _address(_PORT_LEFT_OUT),
        None,
        "for /metrics (default: 127.0.0.1, 2400 above the port of --listen)",
    )
    device: str = _flag(_device, "cpu", "where rows and state are kept: cpu or cuda:N")
    threads: int = _flag(_count(1, 1024), _default_threads(), "threads that share a large call")
    memory_limit: int | Share = _flag(
        read_size_or_share, "80%", "for tables: a size, or a share of the machine, container or GPU"
    )
    row_cache: int | Share = _flag(
        read_size_or_share,
        "25%",
        "for the hot rows of disk and host tables: a size, or a share of --memory-limit",
    )
    data_dir: Path | None = _flag(read_path, None, "keep the data here, to come back after a stop")
    fsync: bool = _flag(
        read_boolean, "false", "sync each change to the disk, to outlast a power cut"
    )
    snapshot_after: int | None = _flag(
        read_size, None, "the size of log that starts a snapshot (default: twice the tables')"
    )
    whole_snapshots: bool = _flag(
        read_boolean, "false", "write every row in each snapshot, as earlier releases need"
    )
    max_call_bytes: int = _flag(read_size, "2GiB", "the arrays of one lookup or push, in or out")
    max_bytes_in_flight: int = _flag(
        read_size, "256MiB", "calls wait while requests, or the work on them, take this much"
    )
    max_clients: int = _flag(_count(1, 10**9), "65536", "clients whose last change is remembered")
    log_format: str = _flag(_log_format, "text", "of the events on standard error: text or json")
    token_file: Path | None = _flag(read_path, None, "holds the token that callers must send")
    read_token_file: Path | None = _flag(
        read_path, None, "holds a second token, which may only read"
    )
    tls_cert: Path | None = _flag(read_path, None, "this shard's certificate chain, as PEM")
    tls_key: Path | None = _flag(read_path, None, "the key of that certificate, as PEM")
    tls_client_ca: Path | None = _flag(
        read_path, None, "admit only clients that this authority signed"
    )
    insecure: bool = _flag(read_boolean, "false", "listen beyond loopback without authentication")
    health_listen: Address | None = _flag(
        _address(None), None, "also serve gRPC health checks, and nothing else, here without TLS"
    )
    peer: Address | None = _flag(
        read_address, None, "this shard's other member: one leads, and the other stands by"
    )
    advertise: Address | None = _flag(
        read_address, None, "where others reach this process (default: --listen)"
    )
    arbiter: str | None = _flag(
        _unquoted,
        None,
        "decides which member leads: etcd://HOST:PORT,.../PREFIX, kubernetes://NAMESPACE/PREFIX "
        "or file://FOLDER",
    )
    arbiter_ca: Path | None = _flag(read_path, None, "reach etcd by TLS, and trust this authority")
    arbiter_cert: Path | None = _flag(read_path, None, "the certificate that etcd is shown, as PEM")
    arbiter_key: Path | None = _flag(read_path, None, "the key of that certificate, as PEM")
    alone: str = _flag(
        _alone, "continue", "what a leader does with changes without a standby: continue or wait"
    )
    failover_after: float = _flag(
        _seconds, "1.5", "the seconds of a leader's silence after which its standby takes over"
    )
    replica_of: tuple[Address, ...] | None = _flag(
        _addresses, None, "be a read-only copy of this shard, whose members are at these addresses"
    )
    max_lag: float = _flag(_seconds, "5", "a replica refuses lookups when so many seconds behind")
    peer_ca: Path | None = _flag(
        read_path, None, "the authority of other servers' certificates (default: --tls-client-ca)"
    )
    peer_name: str | None = _flag(
        _unquoted, None, "the name in other servers' certificates (default: their hosts)"
    )
    parent: int | None = _flag(
        _count(1, 2**31), None, "print the bound addresses as JSON, and stop when this process ends"
    )


def parse_config(arguments: Sequence[str] | None, environment: Mapping[str, str]) -> Config:
    """Exits with a usage message if a flag or a variable is wrong."""
    parser = argparse.ArgumentParser(
        prog="embank-server",
        description="One shard of an embank cluster.",
        epilog="Each flag is also a variable: --memory-limit is EMBANK_MEMORY_LIMIT. "
        "A switch may have a value, as in --fsync=false.",
        allow_abbrev=False,
    )
    try:
        config = _parse(parser, sys.argv[1:] if arguments is None else arguments, environment)
    except InvalidArgument as error:
        parser.error(str(error))
    if config.shard >= config.shards:
        parser.error(f"--shard is {config.shard}, but must be below --shards, {config.shards}")
    if config.fsync and not config.data_dir:
        parser.error("--fsync needs --data-dir, without which nothing is kept")
    return config


def _parse(
    parser: argparse.ArgumentParser, arguments: Sequence[str], environment: Mapping[str, str]
) -> Config:
    switches = {}
    for option in fields(Config):
        read, text, description = (option.metadata[key] for key in ("read", "text", "help"))
        variable = f"EMBANK_{option.name.upper()}"
        given = environment.get(variable, "")
        if read is read_path:
            given = unquoted_path(given)
        default = read(f"${variable}", given) if given.strip() else option.default
        flag = "--" + option.name.replace("_", "-")
        if read is read_boolean:
            switches[flag] = option.name
            parser.add_argument(flag, action="store_true", default=default, help=description)
        else:
            shown = f"{description} (default: {text})" if text else description
            parser.add_argument(
                flag, type=_for_argparse(read, flag), default=default, help=shown.replace("%", "%%")
            )
    others, switched = split_switches(arguments, switches)
    values = vars(parser.parse_args(others))
    values.update((switches[flag], value) for flag, value in switched.items())
    return Config(**values)


def _for_argparse(read: _Reader, flag: str) -> Callable[[str], object]:
    """argparse would replace the message of an `InvalidArgument`, as of any `ValueError`."""

    def parse(text: str) -> object:
        try:
            return read(flag, text)
        except InvalidArgument as error:
            raise argparse.ArgumentError(None, str(error)) from None

    return parse


def check_needed_flags(*needs: tuple[str, object, str, object]) -> None:
    """Refuse a flag that is given without the one it needs.

    Each need is a flag's name and value, and then those of the flag that it needs.
    """
    for flag, value, needed, needed_value in needs:
        if value and not needed_value:
            raise InvalidArgument(f"{flag} needs {needed}")


def metrics_address(config: Config) -> Address:
    """Where `/metrics` is served. A port that was not given follows that of `--listen`."""
    host, port = config.metrics_listen or Address("127.0.0.1", _PORT_LEFT_OUT)
    if port == _PORT_LEFT_OUT:
        following = config.listen.port + _METRICS_PORT_OFFSET
        port = following if config.listen.port and following <= 65535 else 0
    return Address(host, port)
