"""Where the two members of a shard keep the record of who leads: one register for each shard."""

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_path
from embank_server.arbiters.base import Arbiter, Entry
from embank_server.arbiters.folder import FolderArbiter
from embank_server.config import Config

__all__ = ["Arbiter", "Entry", "open_arbiter"]


def open_arbiter(config: Config) -> Arbiter:
    """The register of `config.shard`, at the arbiter that `--arbiter` names. Nothing is contacted.

    Raises:
        InvalidArgument: The URL or a TLS file is wrong.
    """
    scheme, _, rest = (config.arbiter or "").partition("://")
    if scheme.lower() != "file":
        raise InvalidArgument(f"--arbiter is {config.arbiter!r}, but must be file://FOLDER")
    return FolderArbiter(read_path("the folder of --arbiter", rest), config.shard)
