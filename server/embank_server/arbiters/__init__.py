"""Where the two members of a shard keep the record of who leads: one register for each shard."""

from embank_server.arbiters.base import Arbiter, Entry
from embank_server.arbiters.urls import open_arbiter

__all__ = ["Arbiter", "Entry", "open_arbiter"]
