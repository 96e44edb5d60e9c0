"""The shard's output for operators: one line an event."""

import logging

from embank_server.config import Config


def configure_events(config: Config) -> None:
    level = logging.WARNING if config.parent else logging.INFO
    logging.basicConfig(level=level, format="%(asctime)s %(levelname)s %(message)s")
