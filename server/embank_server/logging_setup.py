"""The shard's output for operators: one line an event, as text or as JSON."""

import datetime
import json
import logging

from embank_server.config import Config


def configure_events(config: Config) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(config.shard) if config.log_format == "json" else _Text())
    logging.basicConfig(
        level=logging.WARNING if config.parent else logging.INFO, handlers=[handler]
    )
    logging.captureWarnings(True)


class _Text(logging.Formatter):
    """Escapes what does not print, so that users' text can neither end a line nor start one."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
        return f"{_time(record)} {record.levelname} {escaped}"


class _Json(logging.Formatter):
    def __init__(self, shard: int) -> None:
        super().__init__()
        self._shard = shard

    def format(self, record: logging.LogRecord) -> str:
        event = {
            "time": _time(record),
            "level": record.levelname,
            "shard": self._shard,
            "message": record.getMessage(),
        }
        if record.exc_info:
            event["exception"] = self.formatException(record.exc_info)
        return json.dumps(event)


def _time(record: logging.LogRecord) -> str:
    moment = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
