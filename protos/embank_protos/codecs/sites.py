"""Where a cluster is, and what a move makes of a table's id. move.proto has the rules."""

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_address
from embank_protos.v1 import move_pb2 as pb

RETIRED_PHASES = (pb.MOVE_PHASE_RETIRED, pb.MOVE_PHASE_FINISHED)
TARGET_PHASES = (pb.MOVE_PHASE_RECEIVING, pb.MOVE_PHASE_SEALED)
PAUSED_PHASES = (pb.MOVE_PHASE_FROZEN, pb.MOVE_PHASE_SEALED)
STEERING_SECONDS = 5.0  # How long a STEER holds.
LONGEST_PUSH_INTERVAL = 1.0


def moved_id(table: int, move: int) -> int:
    return table ^ move


def knows_of_commit(state: pb.MoveState, move: int) -> bool:
    """Whether a shard knows that the move was committed. A target forgets that when it finishes."""
    is_retired = state.id == move and state.phase in RETIRED_PHASES
    return is_retired or any(origin.move == move for origin in state.origins)


def check_sites(*sites: pb.Site) -> None:
    for shard in (shard for site in sites for shard in site.shards):
        if not shard.addresses:
            raise InvalidArgument("each shard of a move needs an address")
        for address in (*shard.addresses, *shard.peers):
            if str(read_address("an address of the move", address)) != address:
                raise InvalidArgument(f"an address of the move is {address!r}, not HOST:PORT")


def addresses_of(site: pb.Site) -> list[str]:
    return [address for shard in site.shards for address in shard.addresses]


def site_text(site: pb.Site) -> str:
    """A site's addresses, as `--addresses` takes them."""
    return ",".join(addresses_of(site))


def phase_name(phase: int) -> str:
    return pb.MovePhase.Name(phase).removeprefix("MOVE_PHASE_").lower() if phase else "none"
