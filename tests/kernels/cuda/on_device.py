"""A pytest plugin that keeps only the tests which `--device` affects."""

# SciPy's arrays are on the host, whatever the device.
_ON_THE_HOST = "tests/kernels/sparse/test_softmax.py::TestKernels::test_scipy_arrays_are_taken"


def _affected(item):
    return "device_name" in item.fixturenames and not item.nodeid.startswith(_ON_THE_HOST)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _affected(item)])
    items[:] = filter(_affected, items)
