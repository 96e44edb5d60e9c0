"""The defaults leave room for as many trainers as docs/operations.md says, by its formula."""

import pytest
import yaml

from embank_server.config import parse_config
from embank_server.state.memory_rule import MemoryRule
from tests.deploy.programs import DEPLOY

MIB, GIB = 1 << 20, 1 << 30


def rule_of(arguments, variables, memory):
    config = parse_config(arguments, variables)
    limit = int(config.memory_limit.fraction * memory)
    return MemoryRule(limit, config.max_bytes_in_flight, memory)


def peak(rule, trainers):
    """With full tables, and calls that take all the room that the shard gives them."""
    calls = rule.room_for_calls(rule.limit, 2 * trainers)
    return rule.limit + calls + 256 * MIB + trainers * 10 * MIB


def check_fits_just(rule, trainers, memory):
    assert all(peak(rule, count) <= memory for count in range(trainers + 1))
    assert peak(rule, trainers + 1) > memory


@pytest.mark.parametrize(("memory", "trainers"), [(2 * GIB, 2), (16 * GIB, 289)])
def test_the_servers_defaults_fit_just_so_many_trainers(memory, trainers):
    rule = rule_of([], {}, memory)
    check_fits_just(rule, trainers, memory)
    assert rule.most_trainers() == trainers


def test_the_charts_defaults_fit_just_43_trainers():
    values = yaml.safe_load((DEPLOY / "chart/values.yaml").read_text())
    memory = int(values["resources"]["limits"]["memory"].removesuffix("Gi")) * GIB
    arguments = [f"--memory-limit={values['memoryLimit']}", *values["extraArgs"]]
    check_fits_just(rule_of(arguments, {}, memory), 43, memory)


@pytest.mark.parametrize(("memory", "trainers"), [(8 * GIB, 15), (16 * GIB, 56)])
def test_the_compose_files_defaults_fit_just_so_many_trainers(memory, trainers):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    shards = [service for name, service in services.items() if name.startswith("shard")]
    assert shards
    for shard in shards:
        check_fits_just(rule_of([], shard["environment"], memory), trainers, memory // len(shards))
