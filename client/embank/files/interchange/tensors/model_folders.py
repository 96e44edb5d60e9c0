"""The tensors of a Hugging Face model's folder, from one file or from many."""

import contextlib
import json
from pathlib import Path

from embank.files.checkpoint.folder import MANIFEST
from embank.files.interchange.source import listing, quoted, read_errors
from embank.files.interchange.tensors.opening import open_arrays
from embank.files.interchange.tensors.stored import Arrays, unreadable
from embank_kernels.errors import DataLoss, InvalidArgument, NotFound

INDEX_SUFFIX = ".index.json"
# In the order in which `from_pretrained` looks for them.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MOST_INDEX_BYTES = 100_000_000


def open_model(path: Path, files: contextlib.ExitStack) -> Arrays:
    """`path` is the folder, or the index of a sharded model."""
    weights = _find_weights(path) if path.is_dir() else path
    if not weights.name.endswith(INDEX_SUFFIX):
        return _open_file(weights, files)
    index = _read_index(weights)
    # Only the file with the wanted tensor need have been downloaded.
    paths = {name: weights.parent / name for name in index.values()}
    shards = {name: _open_file(shard, files) for name, shard in paths.items() if shard.exists()}
    arrays = {}
    for key, name in index.items():
        if name not in shards:
            arrays[key] = unreadable((), NotFound(f"its file {quoted(name)} is missing"))
        elif key not in shards[name]:
            raise DataLoss(f"{weights} lists {quoted(key)} in {quoted(name)}, which lacks it")
        else:
            arrays[key] = shards[name][key]
    return arrays


def _find_weights(folder: Path) -> Path:
    names = sorted(path.name for path in folder.iterdir())
    if usual := [name for name in _USUAL_NAMES if name in names]:
        return folder / usual[0]
    if MANIFEST in names:
        raise InvalidArgument("it is a checkpoint, which `embank load` reads")
    others = [name for name in names if name.endswith(INDEX_SUFFIX)]
    others = others or [name for name in names if name.endswith(".safetensors")]
    if len(others) == 1:
        return folder / others[0]
    files = listing([quoted(name) for name in others or names])
    raise InvalidArgument(
        "it is a folder without a model.safetensors, a pytorch_model.bin or an index of either; "
        f"name the file to import{files and ':'}{files}"
    )


def _read_index(path: Path) -> dict[str, str]:
    """The name of each tensor's file."""
    with read_errors(path, "model's index"):
        if (size := path.stat().st_size) > _MOST_INDEX_BYTES:
            raise ValueError(f"it has {size:,} bytes")
        content = json.loads(path.read_bytes())
        index = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(index, dict):
            raise ValueError("it has no weight_map")
        for name in index.values():
            if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
                raise ValueError(f"it lists {quoted(str(name))}, which is no file of its folder")
    return index


def _open_file(path: Path, files: contextlib.ExitStack) -> Arrays:
    if (arrays := open_arrays(path, files)) is None:
        raise DataLoss(f"{path} is damaged, or is neither a safetensors nor a PyTorch file")
    return arrays
