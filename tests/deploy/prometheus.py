"""A real Prometheus with the alerts, and the dashboard's queries to ask it."""

import contextlib
import json
import time
import urllib.parse
import urllib.request

import yaml

from tests.deploy.programs import DEPLOY, program, running
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually

ALERTS = DEPLOY / "chart" / "files" / "alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((ALERTS.parent / "dashboard.json").read_text())
FOLLOWERS_ROW = "Standbys and replicas"
SCRAPE_SECONDS = 0.5


def get(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=30) as response:
        return response.read().decode()


class Prometheus:
    def __init__(self, address, targets):
        self._address, self._targets = address, targets

    def ask(self, path, **parameters):
        url = f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(get(url))["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.ask("query", query=query)["result"]]

    def catch_up(self):
        """Wait until every shard has been scraped again, and return the time."""
        query = f"count(timestamp(up) > {time.time()} and up == 1)"
        eventually(lambda: self.values(query) == [len(self._targets)], "a scrape of every shard")
        return time.time()

    def tables_in(self, query, start, end):
        """Those for which the query was true at any moment."""
        found = self.ask("query_range", query=query, start=start, end=end, step=SCRAPE_SECONDS)
        return {series["metric"]["table"] for series in found["result"]}


@contextlib.contextmanager
def scraping(targets, folder):
    """With the compose file's configuration, but for the targets and the interval."""
    address = f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((DEPLOY / "compose" / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = f"{SCRAPE_SECONDS * 1000:.0f}ms"
    config["scrape_configs"][0]["static_configs"][0]["targets"] = targets
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yml").write_text(ALERTS.read_text())
    command = [
        program("prometheus"),
        *(f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"),
        f"--web.listen-address={address}",
    ]
    with running(command, folder / "log"):
        prometheus = Prometheus(address, targets)
        prometheus.catch_up()
        yield prometheus


def dashboard_queries():
    """By the title of their row, and then of their panel."""
    rows = {}
    for panel in DASHBOARD["panels"]:
        if panel["type"] == "row":
            row = rows[panel["title"]] = {}
        else:
            row[panel["title"]] = [filled_in(target["expr"]) for target in panel["targets"]]
    return rows


def filled_in(query):
    variables = {"$cluster": "compose", "$table": ".*", "$__rate_interval": "1m", "$__range": "5m"}
    for name, value in variables.items():
        query = query.replace(name, value)
    return query
