"""Record what a release promises: `python -m tests.release.record VERSION`.

This writes tests/release/VERSION/ from the release's own code, whose commit must be in `COMMITS` of
tests/harness/release.py. It needs buf, which `make lint` installs.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.harness.release import COMMITS, MissingHistory, unpack

_HERE = Path(__file__).parent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=list(COMMITS))
    version = parser.parse_args().version
    folder = _HERE / version
    if folder.exists():
        sys.exit(f"{folder} exists. A release is recorded once: add a version instead.")

    with tempfile.TemporaryDirectory() as scratch:
        try:
            release = unpack(version, scratch)
        except MissingHistory as error:
            sys.exit(str(error))
        listing = release.run(_HERE / "interface.py", release.folder)
        buf = Path(sys.executable).with_name("buf")
        schema = subprocess.check_output(
            [buf, "build", "--exclude-source-info", "--output=-#format=binpb"], cwd=release.folder
        )
    if unseen := [line for line in listing.splitlines() if line.endswith(": no samples")]:
        sys.exit(f"The labels of {unseen} are unknown. Give them a sample in interface.py.")

    folder.mkdir()
    heading = f"# The interface of embank {version}, written by record.py. Never edit it.\n"
    (folder / "interface.txt").write_text(heading + listing)
    (folder / "schema.binpb").write_bytes(schema)


if __name__ == "__main__":
    main()
