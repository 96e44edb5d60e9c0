"""A log that a release's own shard wrote replays to the same bits."""

from tests.harness.processes import Shards
from tests.release import log_writer


def test_a_releases_log_replays_to_the_same_rows_slots_and_positions(release, tmp_path, capsys):
    flags = [f"--data-dir={tmp_path}"]
    with release.shards(flags=flags) as old:  # Leaving kills it, so it takes no snapshot.
        release.run(log_writer.__file__, "train", *old.addresses)
        expected = release.run(log_writer.__file__, "digest", *old.addresses)
    assert not list(tmp_path.glob("snapshot*"))
    assert len(expected.splitlines()) == len(log_writer.KINDS)
    with Shards(flags=flags) as new:
        log_writer.digest(*new.addresses)
    assert capsys.readouterr().out == expected
