"""The checksum of a stored row, and reading many rows at once."""

import os

import numpy as np
import pytest

from embank_kernels.cpu import row_files

KEY = 2**62 + 12345


def mix(word):
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
    return word ^ word >> 31


def checksum(words, address):
    """As docs/storage.md gives it."""
    mixed = (mix((word + n * 0x9E3779B97F4A7C15) % 2**64) for n, word in enumerate(words, 1))
    return (sum(mixed) + mix(address ^ KEY)) % 2**64


def sealed(count, words):
    rng = np.random.default_rng(words)
    rows = rng.integers(2**64, size=(count, words), dtype=np.uint64)
    addresses = (7 << 32) + np.arange(count)
    row_files.seal(rows, addresses, KEY)
    return rows, addresses


@pytest.mark.parametrize("words", [3, 8, 9, 10, 17, 66])
def test_the_checksum_follows_its_formula(words):
    rows, addresses = sealed(5, words)
    expected = map(checksum, rows[:, :-1].tolist(), addresses.tolist())
    assert rows[:, -1].tolist() == list(expected)
    assert row_files.first_damaged(rows, addresses, KEY) == -1


def test_any_flipped_bit_and_any_other_place_is_noticed():
    rows, addresses = sealed(3, 11)
    for bit in range(11 * 64):
        damaged = rows.copy()
        damaged[1, bit // 64] ^= np.uint64(1 << bit % 64)
        assert row_files.first_damaged(damaged, addresses, KEY) == 1
    assert row_files.first_damaged(rows, addresses + 1, KEY) == 0
    assert row_files.first_damaged(rows, addresses, KEY + 1) == 0
    assert row_files.first_damaged(np.zeros_like(rows), addresses, KEY) == 0


@pytest.mark.parametrize("cache", ["warm", "cold", "with pread alone"])
def test_rows_are_read_from_many_files_in_any_order(tmp_path, monkeypatch, cache):
    if cache == "with pread alone":
        read = row_files._system_calls()[0]
        monkeypatch.setattr(row_files, "_system_calls", lambda: (read, 0, 0))
    rng = np.random.default_rng(0)
    contents = rng.integers(2**64, size=(2, 2000, 5), dtype=np.uint64)
    with (tmp_path / "a").open("w+b", 0) as first, (tmp_path / "b").open("w+b", 0) as second:
        for file, rows in zip((first, second), contents, strict=True):
            file.write(rows.tobytes())
            if cache == "cold" and hasattr(os, "posix_fadvise"):
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        which = np.concatenate([rng.integers(2, size=100), [0] * 300, [1] * 300, [0, 1]])
        numbers = np.concatenate([rng.integers(2000, size=100), np.arange(600), [5, 6]])
        descriptors = np.array([first.fileno(), second.fileno()])[which]
        found = np.empty((len(which), 5), np.uint64)
        assert row_files.read_rows(descriptors, numbers * 40, found) == -1
        np.testing.assert_array_equal(found, contents[which, numbers])
        second.truncate(450 * 40 + 7)
        assert row_files.read_rows(descriptors[100:], numbers[100:] * 40, found[100:]) == 450
