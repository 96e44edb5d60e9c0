"""The HTTP side of /metrics: its two formats, and scrapers that are many, slow or wrong."""

import contextlib
import gzip
import http.client
import math
import socket
import threading
import types
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import prometheus_client.openmetrics.exposition
import prometheus_client.openmetrics.parser
import prometheus_client.parser
import pytest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from embank import optim
from embank_server.config import Address
from embank_server.metrics import endpoint
from embank_server.metrics.family import TableFamily, table_label
from embank_server.tables.histogram import Histogram
from tests.harness.memory import peak_bytes

AS_PROMETHEUS = {
    "Accept": "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5",
    "Accept-Encoding": "gzip",
}


def parse(text, openmetrics):
    package = prometheus_client.openmetrics if openmetrics else prometheus_client
    return list(package.parser.text_string_to_metric_families(text))


def request(address, method="GET", headers=None):
    with contextlib.closing(http.client.HTTPConnection(str(address), timeout=60)) as connection:
        connection.request(method, "/metrics", headers=headers or {})
        response = connection.getresponse()
        return response, response.read()


def exchange(address, data):
    with socket.create_connection(address, timeout=60) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as answer:
            return answer.read()


def serve(render):
    return endpoint.Endpoint(Address("127.0.0.1", 0), render).address


@pytest.mark.parametrize("openmetrics", [False, True])
def test_the_text_parses_as_that_of_prometheus_client_does(openmetrics):
    names = ['a"} 1\nevil{x="', "back\\slash\\n", "naïve/表", *map(str, range(600))]
    values = [math.inf, 2**62 + 1, 1e-300, *np.random.default_rng(0).uniform(0, 1e9, 600).tolist()]
    ours = [TableFamily(f"a_{kind}", kind, "Help.") for kind in ("counter", "gauge", "histogram")]
    theirs = [
        CounterMetricFamily("a_counter", "Help.", labels=["table"]),
        GaugeMetricFamily("a_gauge", "Help.", labels=["table"]),
        HistogramMetricFamily("a_histogram", "Help.", labels=["table"]),
    ]
    for count, (name, value) in enumerate(zip(names, values, strict=True)):
        ours[0].add(table_label(name), value)
        theirs[0].add_metric([name], value)
        ours[1].add(table_label(name), -value)
        theirs[1].add_metric([name], -value)
        ours[2].add_histogram(table_label(name), Histogram((1e-6, 1), (count, 0, 2), value))
        theirs[2].add_metric([name], [("1e-06", count), ("1.0", count), ("+Inf", count + 2)], value)

    package = prometheus_client.openmetrics if openmetrics else prometheus_client
    expected = package.exposition.generate_latest(types.SimpleNamespace(collect=lambda: theirs))
    text = "".join(piece for family in ours for piece in family.text(openmetrics))
    if openmetrics:
        text += "# EOF\n"
    assert parse(text, openmetrics) == parse(expected.decode(), openmetrics)


def test_a_shard_gives_the_same_samples_in_both_formats(cluster, client):
    client.create_table("t", rows=2, dim=2, optimizer=optim.Rprop()).push([0, 1], np.ones((2, 2)))
    address = urllib.parse.urlsplit(cluster.metrics_urls[0]).netloc
    plain, text = request(address)
    packed, data = request(address, headers=AS_PROMETHEUS)
    assert plain.getheader("Content-Type").startswith("text/plain; version=0.0.4")
    assert packed.getheader("Content-Type").startswith("application/openmetrics-text; version=1.0")
    assert packed.getheader("Content-Encoding") == "gzip"

    def of_tables(families):
        return [sample for f in families for sample in f.samples if "table" in sample.labels]

    samples = of_tables(parse(text.decode(), False))
    assert len(samples) > 40
    assert samples == of_tables(parse(gzip.decompress(data).decode(), True))


def test_odd_requests_get_a_fitting_answer():
    address = serve(lambda _: iter([b"a 1\n"]))
    assert exchange(address, b"GET / HTTP/1.0\r\n\r\n").endswith(b"\r\n\r\na 1\n")
    assert b"400" in exchange(address, b"\x16\x03\x01 no request\r\n\r\n")
    endless = b"GET / HTTP/1.1\r\nA: ".ljust(endpoint._MOST_REQUEST_BYTES, b"a")
    assert exchange(address, endless).startswith(b"HTTP/1.1 431")
    assert request(address, "OPTIONS")[0].getheader("Allow") == "OPTIONS,GET"
    assert request(address, "DELETE")[0].status == 405


def test_an_answer_that_breaks_off_is_not_taken_for_a_whole_one():
    def render(_):
        yield b"a 1\n" * 50_000
        raise ZeroDivisionError

    with pytest.raises(http.client.IncompleteRead):
        request(serve(render))


def test_many_scrapers_of_a_large_answer_are_all_served_in_little_memory():
    piece, pieces, scrapers = b"a 1\n" * 4096, 256, 40
    address = serve(lambda _: (piece for _ in range(pieces)))
    together = threading.Barrier(scrapers)

    def scrape(_):
        with socket.create_connection(address, timeout=60) as connection:
            connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            together.wait(60)
            return sum(map(len, iter(lambda: connection.recv(1 << 14), b"")))

    def scrape_together():
        with ThreadPoolExecutor(scrapers) as threads:
            sizes.extend(threads.map(scrape, range(scrapers)))

    sizes = []
    peak = peak_bytes(scrape_together)
    assert min(sizes) > pieces * len(piece)
    assert peak < 2 * pieces * len(piece)


def test_scrapers_that_stall_are_cut_off_and_the_next_is_served(monkeypatch):
    monkeypatch.setattr(endpoint, "_MOST_SCRAPES", 1)
    monkeypatch.setattr(endpoint, "_MOST_CONNECTIONS", 3)
    monkeypatch.setattr(endpoint, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(endpoint._Handler, "timeout", 1)
    ended = threading.Event()

    def render(openmetrics):
        if openmetrics:
            yield b"after" if ended.is_set() else b"beside"
            return
        try:
            while True:
                yield b"a 1\n" * 4096
        finally:
            ended.set()

    address = serve(render)
    with (
        socket.create_connection(address, timeout=60) as silent,
        socket.create_connection(address, timeout=60) as deaf,
    ):
        deaf.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert deaf.recv(1)
        assert gzip.decompress(request(address, headers=AS_PROMETHEUS)[1]) == b"after"
        assert silent.recv(1) == b""
