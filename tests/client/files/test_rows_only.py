"""Loading into a table that was created otherwise: a warning, or just the rows."""

import warnings

import numpy as np
import pytest

import embank
from embank.init import Constant
from tests.client.files.contents import contents

SGD, ADAGRAD = embank.optim.SGD(lr=1.0), embank.optim.Adagrad(lr=0.5)
VALUES = np.arange(20, dtype=np.float32).reshape(10, 2) * 5000


@pytest.fixture
def saved(client, tmp_path):
    """A checkpoint of the table "t" with VALUES and the parameter "p"."""
    client.create_table("t", rows=10, dim=2, optimizer=SGD).write(np.arange(10), VALUES)
    client.create_parameter("p", VALUES, optimizer=SGD)
    client.save(tmp_path, extra=b"epoch 3")
    return tmp_path


def test_replacing_a_table_that_was_created_otherwise_warns_first(small, saved):
    table = small.create_table("t", rows=20, dim=2, optimizer=ADAGRAD)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning):
            small.load(saved)
        assert (table.info().rows, small.parameters()) == (20, [])
        said = "rows is 10, not 20; optimizer is SGD, not Adagrad.*rows_only=True"
        with pytest.warns(UserWarning, match=said) as caught:
            small.load(saved)
        assert caught[0].filename == __file__
        small.load(saved)  # Now they are alike.


@pytest.mark.parametrize(
    "kind", [{"rows": 20}, {"admit_after": 2}, {"dtype": "float64", "shards": 1}]
)
def test_rows_only_keeps_the_table_and_its_optimizer(small, saved, kind):
    table = small.create_table("t", dim=2, optimizer=ADAGRAD, init=Constant(7), **kind)
    dense = small.create_parameter("p", np.zeros((10, 2)), optimizer=ADAGRAD)
    assert small.load(saved, rows_only=True) == b"epoch 3"
    np.testing.assert_array_equal(dense.read(), VALUES)
    np.testing.assert_array_equal(table.read(np.arange(11)), [*VALUES, [7, 7]])
    table.push([0], [[3.0, -4.0]])  # Adagrad's first step has the length of lr.
    np.testing.assert_allclose(table.read(0), VALUES[0] + [-0.5, 0.5])


@pytest.mark.parametrize(
    ("options", "error", "why"),
    [
        (None, embank.NotFound, "create it first"),
        ({"dim": 3}, embank.InvalidArgument, "dim=2, but is now a table with dim=3"),
        ({"rows": 9}, embank.InvalidArgument, 'do not fit table "t".*is 9'),
        ({"dtype": "float16"}, embank.InvalidArgument, "must be finite"),
        ({"max_rows": 6}, embank.ResourceExhausted, "allow_eviction"),
    ],
)
def test_rows_that_do_not_suit_are_refused_before_any_is_written(small, saved, options, error, why):
    small.create_parameter("p", np.zeros((10, 2)), optimizer=None)  # It would be written first.
    if options:
        small.create_table("t", optimizer=SGD, **{"dim": 2} | options)
    before = contents(small)
    with pytest.raises(error, match=why):
        small.load(saved, rows_only=True)
    assert contents(small) == before


def test_rows_only_may_evict_if_allowed(small, saved):
    small.create_parameter("p", np.zeros((10, 2)), optimizer=None)
    table = small.create_table("t", dim=2, optimizer=SGD, max_rows=6)
    small.load(saved, rows_only=True, allow_eviction=True)
    assert table.info().rows == 6
    for ids, values in table.scan():
        np.testing.assert_array_equal(values, VALUES[ids])


def test_the_command_loads_rows_only(small, saved, command):
    table = small.create_table("t", rows=20, dim=2, optimizer=ADAGRAD)
    command(small, "load", saved, "--table", "t", "--rows-only")
    assert table.info().rows == 20
    np.testing.assert_array_equal(table.read(np.arange(10)), VALUES)
