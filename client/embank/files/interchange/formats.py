"""Which format a path has: by its suffix where that leaves no doubt, and else by its content."""

import contextlib
import os
import stat
from pathlib import Path

from embank.files.interchange import changes_files, parquet
from embank.files.interchange.options import Options
from embank.files.interchange.source import Source, read_errors
from embank.files.interchange.tensors import choosing, model_folders, opening
from embank.files.interchange.text.reading import read_text
from embank.files.progress import Progress
from embank_kernels.errors import InvalidArgument
from embank_protos.spec import TableSpec

_HEAD_BYTES = 32
_OTHER_FORMATS = {
    b"\xba\x16\x4f\x2f": "a fastText model; import its .vec file",
    b"\x89HDF": "HDF5; save the rows as .npy or .safetensors",
    b"GGUF": "GGUF; import the model's safetensors",
    b"ARROW1": "Arrow IPC; save it as Parquet",
    b"\xfd7zXZ\0": "compressed with xz; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
    **{b"BZh%d1AY&SY" % level: "compressed with bzip2; unpack it" for level in range(1, 10)},
    **{
        bytes([0x80, protocol]): "a pickle, which could run code; from gensim, use "
        "save_word2vec_format, and from pandas, to_parquet"
        for protocol in range(2, 6)
    },
}


def open_source(
    path: Path,
    options: Options,
    table: TableSpec | None,
    progress: Progress | None,
    files: contextlib.ExitStack,
) -> Source:
    """`table` is the one that the rows are for, if it exists. `files` closes what is opened."""
    with read_errors(path, "file of rows"):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode) or path.name.endswith(model_folders.INDEX_SUFFIX):
            return choosing.choose(model_folders.open_model(path, files), options)
        if not stat.S_ISREG(mode):
            raise InvalidArgument("it is a pipe or a device, but must be a file or a folder")
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if path.suffix.lower() == ".parquet" or head.startswith(parquet.MAGIC):
            opened = parquet.open_file(path, files)
            changes = changes_files.read_parquet(path, opened, options)
            return changes or parquet.read_parquet(path, opened, options)
        if (arrays := opening.open_arrays(path, files)) is not None:
            changes = changes_files.read_arrays(path, arrays, options)
            return changes or choosing.choose(arrays, options)
        for magic, what in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise InvalidArgument(f"it is {what}")
        return read_text(path, options, table, progress, files)
