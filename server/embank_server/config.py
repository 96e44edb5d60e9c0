"""The flags of `embank-server`. Each is also a variable: `--data-dir` is `EMBANK_DATA_DIR`."""

import argparse
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from embank_protos import limits

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {f"{unit}I": 1024**power for power, unit in enumerate("KMGT", 1)}
_MOST_DEFAULT_THREADS = 8


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Share(NamedTuple):
    """A part of the device's memory."""

    fraction: float


def _address(text: str) -> Address:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:7070")
    return Address(match[1] or match[2], int(match[3]))


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([KMGT]I?|)B?", text.upper())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 512MiB or 8GiB")
    return size


def _size_or_share(text: str) -> int | Share:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)%", text)
    return Share(float(match[1]) / 100) if match and 0 < float(match[1]) <= 100 else _size(text)


def _count(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,18}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "0", "false", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("1", "true", "yes")


def _log_format(text: str) -> str:
    if text not in ("text", "json"):
        raise argparse.ArgumentTypeError(f"{text!r} is not text or json")
    return text


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return Path(text)


def _flag(parse: Callable[[str], object], default: str | None, description: str) -> Any:
    """A field of `Config`. Its default is written as a user would write it."""
    metadata = {"parse": parse, "text": default, "help": description}
    return field(default=None if default is None else parse(default), metadata=metadata)


def _default_threads() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return str(min(cores or 1, _MOST_DEFAULT_THREADS))


@dataclass(frozen=True)
class Config:
    shard: int = _flag(_count(0, limits.MAX_SHARDS - 1), "0", "this shard's number, from 0")
    shards: int = _flag(_count(1, limits.MAX_SHARDS), "1", "the number of shards in the cluster")
    cluster: str = _flag(str, "", "a name that tells this cluster's shards from another's")
    listen: Address = _flag(_address, "127.0.0.1:7070", "for gRPC; port 0 takes a free one")
    metrics_listen: Address | None = _flag(
        _address, None, "for /metrics (default: 127.0.0.1, 2400 above the port of --listen)"
    )
    device: str = _flag(str, "cpu", "where rows and state are kept: cpu or cuda:N")
    threads: int = _flag(_count(1, 1024), _default_threads(), "threads that share a large call")
    memory_limit: int | Share = _flag(
        _size_or_share, "80%", "for tables: a size, or a share of the machine, container or GPU"
    )
    data_dir: Path | None = _flag(_folder, None, "keep the data here, to come back after a stop")
    fsync: bool = _flag(_switch, "false", "sync each change to the disk, to outlast a power cut")
    snapshot_after: int | None = _flag(
        _size, None, "the size of log that starts a snapshot (default: twice the tables')"
    )
    max_call_bytes: int = _flag(_size, "2GiB", "the arrays of one lookup or push, in or out")
    max_bytes_in_flight: int = _flag(
        _size, "256MiB", "calls wait while requests, or the work on them, take this much"
    )
    max_clients: int = _flag(_count(1, 10**9), "65536", "clients whose last change is remembered")
    log_format: str = _flag(_log_format, "text", "of the events on standard error: text or json")
    token_file: Path | None = _flag(Path, None, "holds the token that callers must send")
    read_token_file: Path | None = _flag(Path, None, "holds a second token, which may only read")
    tls_cert: Path | None = _flag(Path, None, "this shard's certificate chain, as PEM")
    tls_key: Path | None = _flag(Path, None, "the key of that certificate, as PEM")
    tls_client_ca: Path | None = _flag(Path, None, "admit only clients that this authority signed")
    insecure: bool = _flag(_switch, "false", "listen beyond loopback without authentication")
    health_listen: Address | None = _flag(
        _address, None, "also serve gRPC health checks, and nothing else, here without TLS"
    )
    parent: int | None = _flag(
        _count(1, 2**31), None, "print the bound addresses as JSON, and stop when this process ends"
    )


def parse_config(arguments: Sequence[str] | None, environment: Mapping[str, str]) -> Config:
    """Exits with a usage message if a flag or a variable is wrong."""
    parser = argparse.ArgumentParser(
        prog="embank-server",
        description="One shard of an embank cluster.",
        epilog="Each flag is also a variable: --memory-limit is EMBANK_MEMORY_LIMIT.",
        allow_abbrev=False,
    )
    for option in fields(Config):
        parse, text, description = (option.metadata[key] for key in ("parse", "text", "help"))
        variable = f"EMBANK_{option.name.upper()}"
        default = option.default
        try:
            default = parse(environment[variable]) if environment.get(variable) else default
        except argparse.ArgumentTypeError as error:
            parser.error(f"{variable}: {error}")
        flag = "--" + option.name.replace("_", "-")
        if parse is _switch:
            parser.add_argument(flag, action="store_true", default=default, help=description)
        else:
            shown = f"{description} (default: {text})" if text else description
            parser.add_argument(flag, type=parse, default=default, help=shown.replace("%", "%%"))
    config = Config(**vars(parser.parse_args(arguments)))
    if config.shard >= config.shards:
        parser.error(f"--shard is {config.shard}, but must be below --shards, {config.shards}")
    if config.fsync and not config.data_dir:
        parser.error("--fsync needs --data-dir, without which nothing is kept")
    return config
