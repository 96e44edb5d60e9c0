"""Several endpoints, TLS, and an etcd that has lost its data."""

import contextlib
import dataclasses
import os
import shutil
import signal

import pytest

from embank_kernels.errors import Unavailable
from embank_server.arbiters import open_arbiter
from embank_server.config import Config, parse_config
from tests.harness.arbiters import Certificates, Etcd
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually
from tests.server.arbiters.relays import relaying, serving, silent

PATIENCE = 30


@pytest.fixture
def place(arbiters):
    return arbiters("etcd").place()


def through(place, *ports):
    endpoints = ",".join(f"127.0.0.1:{port}" for port in ports)
    return open_arbiter(Config(arbiter=f"etcd://{endpoints}/{place.prefix}"))


def test_a_silent_endpoint_is_passed_over_and_not_asked_again(place):
    with serving(silent) as mute:
        arbiter = through(place, free_port(), mute.port, place.server.port)
        assert arbiter.read(3).text is None
        for text in "abc":
            assert arbiter.swap(arbiter.read(PATIENCE).version, text, PATIENCE)
        assert mute.accepted == 1


def test_a_slow_endpoint_still_counts_after_the_next_was_asked(place):
    with serving(silent) as mute:
        slow = relaying(place.server.port, lambda _: eventually(lambda: mute.accepted, "the next"))
        with serving(slow) as relay:
            assert through(place, relay.port, mute.port).swap("", "stored", 3) is True


def test_a_swap_whose_answer_was_lost_is_not_reported_as_refused(place):
    with serving(relaying(place.server.port, passes=lambda _: False)) as lossy:
        arbiter = through(place, lossy.port, place.server.port)
        with pytest.raises(Unavailable, match="may be stored"):
            arbiter.swap("", "landed", PATIENCE)
    assert arbiter.read(PATIENCE).text == "landed"


def test_a_swap_is_refused_if_the_other_endpoint_never_got_it(place):
    assert place.open().swap("", "first", PATIENCE)
    assert through(place, free_port(), place.server.port).swap("", "second", PATIENCE) is False


def test_a_member_without_a_quorum_gives_no_stale_record(tmp_path):
    with contextlib.ExitStack() as stack:
        cluster = [Etcd(tmp_path / str(number)) for number in range(2)]
        for etcd in cluster:
            etcd.cluster = cluster
            stack.callback(etcd.close)
            etcd.launch()
        for etcd in cluster:
            etcd.wait()
        arbiter = cluster[0].place().open()
        assert arbiter.swap("", "stored", PATIENCE)
        cluster[1].process.send_signal(signal.SIGSTOP)
        os.waitpid(cluster[1].process.pid, os.WUNTRACED)
        with pytest.raises(Unavailable):
            arbiter.read(0.5)


def test_a_version_does_not_outlive_the_data_of_etcd(tmp_path):
    with contextlib.closing(Etcd(tmp_path)) as etcd:
        etcd.start()
        arbiter = etcd.place().open()
        assert arbiter.swap("", "before", PATIENCE)
        before = arbiter.read(PATIENCE)
        with etcd.stopped():
            shutil.rmtree(tmp_path / "data")
        assert arbiter.swap("", "after", PATIENCE)
        assert arbiter.swap(before.version, "stale", PATIENCE) is False


def test_both_sides_check_certificates_and_renewed_files_are_used(tmp_path):
    trusted, foreign = Certificates(tmp_path / "trusted"), Certificates(tmp_path / "foreign")
    with contextlib.closing(Etcd(tmp_path / "etcd", trusted)) as etcd:
        etcd.start()
        place = etcd.place()
        assert place.open().swap("", "stored", PATIENCE)

        def read(**changes):
            config = dataclasses.replace(parse_config(place.flags(), {}), **changes)
            return open_arbiter(config).read(PATIENCE)

        with pytest.raises(Unavailable, match="certificate verify failed"):
            read(arbiter_ca=foreign.ca)
        with pytest.raises(Unavailable, match="not valid for 'localhost'"):
            read(arbiter=f"etcd://localhost:{etcd.port}/{place.prefix}")
        with pytest.raises(Unavailable):
            read(arbiter_cert=None, arbiter_key=None)
        with pytest.raises(Unavailable):
            read(arbiter_ca=None, arbiter_cert=None, arbiter_key=None)

        flags = [*place.flags(), f"--arbiter-cert={foreign.own}", f"--arbiter-key={foreign.own}"]
        arbiter = open_arbiter(parse_config(flags, {}))
        with pytest.raises(Unavailable):
            arbiter.read(PATIENCE)
        shutil.copy(trusted.own, foreign.own)
        assert arbiter.read(PATIENCE).text == "stored"
