"""A pytest plugin that keeps only the tests which `--device` affects."""


def pytest_collection_modifyitems(config, items):
    others = [item for item in items if "device_name" not in item.fixturenames]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if "device_name" in item.fixturenames]
