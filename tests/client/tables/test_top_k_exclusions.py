"""`exclude` in the forms that other libraries have for lines of unequal length."""

import numpy as np
import pytest
import torch

pyarrow = pytest.importorskip("pyarrow")
sparse = pytest.importorskip("scipy.sparse")
pytestmark = pytest.mark.parametrize("cluster", [3], indirect=True)
LINES = [[5], [4, 3], []]
MASKED = np.ma.array([[5, 4], [4, 3], [5, 4]], mask=[[0, 1], [0, 0], [1, 1]])
WITH_A_STORED_ZERO = ([1, 2.5, 1, 0], ([0, 1, 1, 2], [5, 4, 3, 5]))
FORMS = {
    "masked": lambda: MASKED,
    "masked lines": lambda: list(MASKED),
    "csr": lambda: sparse.csr_matrix(WITH_A_STORED_ZERO),
    "coo": lambda: sparse.coo_array(WITH_A_STORED_ZERO),
    "arrow": lambda: pyarrow.array(LINES),
    "nested": lambda: torch.nested.nested_tensor(
        [torch.tensor(line, dtype=torch.int64) for line in LINES], layout=torch.jagged
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_just_the_ids_that_it_holds_are_left_out(client, form):
    table = client.create_table("t", rows=6, dim=1, optimizer=None)
    table.write(range(6), np.arange(6)[:, None])
    ids, _ = table.top_k(np.ones((3, 1)), 2, exclude=FORMS[form]())
    assert ids.tolist() == [[4, 3], [5, 2], [5, 4]]
