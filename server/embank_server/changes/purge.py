"""Ridding the shard's files of what has been deleted.

It changes no row. It is logged so that every follower, and a shard that restarts halfway, takes the
snapshot that replaces its older files.
"""

from embank_protos.v1 import shard_pb2 as pb
from embank_server.changes.base import Change
from embank_server.state.claims import StillWanted


class Purge(Change):
    def apply(self, now: float) -> None:
        self.state.purges.due = self.state.history.mark.position + 1

    def answer(self, response: pb.ChangeResponse, still_wanted: StillWanted) -> None:
        position = self.state.history.mark.position  # A repeat does not know its own.
        self.state.purges.wait(position, self.request.purge.forget, still_wanted)
