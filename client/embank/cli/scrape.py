"""Reads a shard's /metrics."""

import http.client
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from embank.rpc.namespace import Namespace
from embank_kernels.errors import Unavailable

_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Scrape:
    samples: list[Sample]

    def total(self, name: str, **labels: str) -> float | None:
        """The sum of the samples with this name and these labels, or `None` if there are none."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def within(self, namespace: Namespace) -> "Scrape":
        """The shard's own samples, and those of the namespace's tables by their short names."""
        samples = []
        for sample in self.samples:
            if "table" not in sample.labels:
                samples.append(sample)
            elif short := namespace.short_name(sample.labels["table"]):
                samples.append(sample._replace(labels=sample.labels | {"table": short}))
        return Scrape(samples)


def scrape(url: str) -> Scrape:
    # urllib would send even loopback requests through $http_proxy.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=_TIMEOUT_SECONDS) as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise Unavailable(f"cannot read the metrics at {url}: {error}") from None
    return Scrape([sample for family in families for sample in family.samples])
