"""How a failed write to the data folder is reported to a client."""

import errno

from embank_kernels.errors import Error, Internal, ResourceExhausted

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_error(problem: str, cause: OSError) -> Error:
    """`ResourceExhausted` if the disk is full, which a user can mend, and otherwise `Internal`."""
    return ResourceExhausted(problem) if cause.errno in _DISK_FULL else Internal(problem)
