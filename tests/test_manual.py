"""The Python examples of the README and the docs run, given what their pages take for granted."""

import re

import numpy as np
import pytest
import torch

import embank
from tests.harness.needs import REPOSITORY

# The tests of their own topics run these pages.
ELSEWHERE = ("jax.md", "migrating.md", "optimizers.md", "tables.md")
PAGES = [
    page
    for page in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name not in ELSEWHERE
]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = torch.nn.EmbeddingBag(10, 64), torch.nn.Linear(64, 1)

    def forward(self, ids, offsets):
        return self.head(self.bag(ids, offsets))


def given(page, client):
    if page == "gpu.md":
        return {}
    if page == "README.md":
        return {"model": Model()}
    table = client.create_table("given", rows=10, dim=4, optimizer=embank.optim.SGD())
    if page != "pytorch.md":
        query, bags = np.ones((2, 4)), {"ids": [1, 2, 3], "offsets": [0, 1]}
        sampled = {"positives": np.array([1, 2]), "negatives": np.array([[1, 3], [4, 5]])}
        odds = {"sampling_probability": np.full(10, 0.1)}
        return {"table": table, "query": query, "d_pooled": query, **bags, **sampled, **odds}
    from embank.torch import EmbeddingBag

    batch = (torch.tensor([1, 2, 3]), torch.tensor([0, 1]))
    return {
        "torch": torch,
        "model": Model(),
        "loader": [(*batch, torch.ones(2, 1))] * 2,
        "loss_of": lambda output, labels=0: (output - labels).square().sum(),
        "bag": EmbeddingBag(table),
        "batches": [batch] * 3,
        "old_bag": torch.nn.EmbeddingBag(10, 4),
    }


@pytest.mark.parametrize("cluster", [3], indirect=True)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, client, cluster, device_name, tmp_path, monkeypatch):
    if page.name == "gpu.md" and device_name == "cpu":
        pytest.skip("needs a GPU: make test-gpu")
    monkeypatch.chdir(tmp_path)
    names = {"np": np, "embank": embank, "client": client, "cluster": cluster}
    names |= given(page.name, client)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page.name, "exec"), names)


def test_the_links_lead_somewhere():
    for page in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
