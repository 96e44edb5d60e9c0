"""Waiting until every follower has carried out a purge."""

import time
from collections.abc import Callable

from embank_protos.codecs.status import MemberMissing
from embank_server.members import clock
from embank_server.members.feed import Feed
from embank_server.state.claims import StillWanted

_POLL_SECONDS = 0.05
# A follower gets so long to come back, as after a failover, and may be silent for as long.
_PATIENCE_SECONDS = 5.0

# Each follower that the leader knows, by a name for people, with its feed if it has one now.
Followers = Callable[[], list[tuple[str, Feed | None]]]


def wait_for_followers(followers: Followers, position: int, still_wanted: StillWanted) -> None:
    began = clock.now()
    heard: dict[str, float] = {}
    while True:
        behind = [(name, feed) for name, feed in followers() if not feed or feed.purged < position]
        if not behind:
            return
        for name, feed in behind:
            if feed:
                heard[name] = max(began, feed.active_at)
                # At first, its report may still be of an earlier purge.
                if feed.purge_failure and clock.now() > began + _PATIENCE_SECONDS:
                    raise MemberMissing(f"{name} could not purge: {feed.purge_failure}")
        overdue = clock.now() - _PATIENCE_SECONDS
        if missing := [name for name, _ in behind if heard.get(name, began) < overdue]:
            raise MemberMissing(
                f"{' and '.join(missing)} did not answer, and may still hold deleted rows. Purge "
                "again once it is back; name a replica that is gone for good in `forget`"
            )
        time.sleep(_POLL_SECONDS)
        still_wanted()
