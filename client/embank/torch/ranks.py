"""How many trainers this one is among."""

import os

import torch.distributed as dist


def group_size() -> int | None:
    """That of the default process group, if there is one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else None


def launched_size() -> int:
    """As `torchrun` and its like announce it."""
    text = os.environ.get("WORLD_SIZE", "")
    return max(int(text), 1) if text.isdecimal() else 1
