"""The README and the docs: their Python examples run, and their links lead somewhere."""

import collections
import re

import numpy as np
import pytest
import torch

import embank
from tests.harness.needs import REPOSITORY

# The tests of their own topics run these pages.
ELSEWHERE = ("jax.md", "migrating.md", "optimizers.md", "tables.md", "tutorial.md")
PAGES = [
    page
    for page in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name not in ELSEWHERE
]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(10, 64)
        self.head = torch.nn.Linear(64, 1)

    def forward(self, ids, offsets):
        return self.head(self.bag(ids, offsets))


def given(page, client):
    """The names that a page's examples use without defining them."""
    if page == "gpu.md":
        return {}
    if page == "README.md":
        return {"model": Model()}
    table = client.create_table("given", rows=10, dim=4, optimizer=embank.optim.SGD())
    if page != "pytorch.md":
        query = np.ones((2, 4))
        bags = {"ids": [1, 2, 3], "offsets": [0, 1]}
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
    monkeypatch.setenv("EMBANK_ADDRESSES", ",".join(cluster.addresses))
    names = {"np": np, "embank": embank, "client": client, "cluster": cluster}
    names |= given(page.name, client)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(compile(example, page.name, "exec"), names)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them of the headings. A repeated one gets a number."""
    seen = collections.Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def test_the_links_lead_somewhere():
    broken = []
    for page in (*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")):
        for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {link}")
    assert not broken


def test_the_readme_lists_every_page():
    readme = (REPOSITORY / "README.md").read_text()
    pages = [page.name for page in REPOSITORY.glob("docs/*.md")]
    assert not [page for page in pages if f"(docs/{page})" not in readme]
