"""`embank demo`."""

import multiprocessing
import re
import sysconfig

import pytest

import embank
from embank.cli.demo.docstrings import read_examples
from embank.cli.demo.trainers import train
from embank.cli.scrape import scrape
from tests.client.cli.processes import press_ctrl_c, run, started
from tests.harness.loopback import free_port


@pytest.fixture
def closed_port():
    return f"http://127.0.0.1:{free_port()}"


def test_demo_learns_without_pytorch_and_past_a_proxy_setting(tmp_path, closed_port):
    (tmp_path / "torch.py").write_text("raise ImportError('the demo must not need PyTorch')")
    result = run("demo", PYTHONPATH=str(tmp_path), http_proxy=closed_port, no_proxy="")
    assert (result.returncode, result.stderr) == (0, "")
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) > 75
    # Two trainers pushed 40 times each, and each shard made one update of every pair of pushes.
    assert re.search(r"updates +40 +40", result.stdout)
    assert re.search(r"signs that flip +[\d.]+% +[\d.]+%", result.stdout)


def test_ctrl_c_ends_every_process_of_the_demo_quietly():
    with started("demo") as process:
        assert any("trainer processes" in line for line in process.stdout)
        press_ctrl_c(process)
        # The shards and trainers hold these pipes too, so this waits for them all.
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (130, "")


def test_a_trainer_that_dies_is_named_and_the_other_is_ended():
    others = set(multiprocessing.active_children())
    with embank.LocalCluster(1) as cluster:
        losses = train(cluster, read_examples())
        next(losses)
        (set(multiprocessing.active_children()) - others).pop().kill()
        with pytest.raises(embank.Unavailable, match=r"trainer [01] ended early"):
            list(losses)
    assert set(multiprocessing.active_children()) <= others


def test_a_python_without_sources_is_explained(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    with pytest.raises(embank.NotFound, match="full installation of Python"):
        read_examples()


def test_metrics_that_cannot_be_read_are_an_embank_error(closed_port):
    with pytest.raises(embank.Unavailable, match=f"cannot read the metrics at {closed_port}"):
        scrape(f"{closed_port}/metrics")
