"""What can befall one shard. Each fault starts from a settled shard, and starts what it has ended.

Each returns the names of the faults that it really caused.
"""

import time

import embank
from embank.cli.promote import promote
from tests.robustness.clusters import FAILOVER_AFTER


def _absence(rng):
    """Seconds: none, about as long as a failover takes to begin, or longer."""
    return rng.choice([0, rng.uniform(0.3, 1.2), 1.5]) * FAILOVER_AFTER


def _victim(shard, rng):
    members = shard.settled()
    return rng.choice([members[0], *members])  # The leader more often.


def kill(shard, rng):
    member = _victim(shard, rng)
    member.kill()
    time.sleep(_absence(rng))
    member.start()
    return ["kill"]


def kill_at_a_point(shard, rng):
    member = _victim(shard, rng)
    point = member.kill_at_its_point(1.0)
    member.start()
    return [f"kill, {point}" if point else "kill"]


def kill_twice(shard, rng):
    member = _victim(shard, rng)
    member.kill()
    point = member.die_in_recovery()
    member.start()
    return ["kill", f"kill, {point}" if point else "kill"]


def pause(shard, rng):
    _victim(shard, rng).pause(0.05 + _absence(rng))
    return ["pause"]


def restart_cleanly(shard, rng):
    member = _victim(shard, rng)
    member.stop()
    member.start()
    return ["SIGTERM"]


def lose_a_disk(shard, rng):
    member = _victim(shard, rng)
    (peer,) = set(shard.members) - {member}
    member.kill()
    # On a busy machine the peer may have just been dropped. The only copy is then not lost.
    if is_lost := shard.has_everything(peer):
        member.lose_disk()
    time.sleep(_absence(rng))
    member.start()
    return ["lost disk" if is_lost else "kill"]


def kill_both(shard, rng):
    members = rng.sample(shard.settled(), 2)
    for member in members:
        member.kill()
    for member in members:
        member.start()
        time.sleep(_absence(rng))
    return ["kill of both members"]


def kill_while_the_peer_catches_up(shard, rng):
    first, second = rng.sample(shard.settled(), 2)
    first.kill()
    time.sleep(1.5 * FAILOVER_AFTER)
    first.start()
    time.sleep(rng.uniform(0.1, 0.6))
    second.kill()
    second.start()
    return ["kill", "kill while the peer returns"]


def hand_over(shard, _):
    try:
        promote(shard.settled()[1].address)
    except embank.Error as error:  # On a busy machine the standby may have just been dropped.
        print(f"no hand-over: {error}")
        return []
    return ["hand-over"]


OF_ANY_SHARD = (kill, kill_at_a_point, kill_at_a_point, kill_twice, pause, restart_cleanly)
OF_A_PAIR = (lose_a_disk, lose_a_disk, kill_both, kill_while_the_peer_catches_up, hand_over)
