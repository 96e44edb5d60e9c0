"""The format versions of the files in a data folder."""


def versions(folder):
    """By kind of file, from the heads as docs/storage.md gives them."""
    return {
        path.name.partition("-")[0]: int.from_bytes(path.read_bytes()[8:16], "little")
        for path in folder.iterdir()
        if path.name != "lock"
    }
