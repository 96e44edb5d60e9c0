"""A click model in the style of DLRM: tables on embank, dense layers under DistributedDataParallel.

    torchrun --nproc-per-node 2 examples/dlrm.py ratings.csv --movies movies.csv --checkpoint saved

A rating of 4 or more counts as a click, and a tenth of the ratings is held out. With --checkpoint
the job saves after every epoch, and the same command goes on from there after it has been killed.
"""

import argparse
import contextlib
import io
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn

import embank
import embank.torch
import training
from delimited import BadFile
from movies import read_genres
from ratings import read_ratings

DIM = 16
RECIPES = {
    "rprop": training.Recipe(embank.optim.Rprop.minibatch(), batch=8192, epochs=4),
    "adagrad": training.Recipe(embank.optim.Adagrad(lr=0.05), batch=1024, epochs=2),
}
Bags = dict[str, list[list[int]]]
Features = dict[str, tuple[Tensor, Tensor]]  # The ids and offsets of a batch.


class ClickModel(nn.Module):
    def __init__(self, tables: dict[str, embank.Table]) -> None:
        super().__init__()
        self.bags = embank.torch.EmbeddingBagCollection(tables, mode="mean")
        self.pairs = torch.triu_indices(len(tables), len(tables), 1).tolist()
        width = len(tables) * DIM + len(self.pairs[0])
        self.top = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: Features) -> Tensor:
        pooled = self.bags.concatenated(features)
        vectors = pooled.unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([pooled, products], dim=1))[:, 0]


def read_examples(ratings_path: str, movies_path: str | None) -> tuple[Bags, Tensor]:
    """For each feature, every rating's bag of raw ids; and whether each rating is a click."""
    data = read_ratings(ratings_path)
    single = {"user": data.users, "movie": data.movies}
    if data.timestamps is not None:
        single |= {"hour": data.timestamps // 3600 % 24, "week": data.timestamps // 604_800}
    bags = {name: [[id] for id in ids.tolist()] for name, ids in single.items()}
    if movies_path:
        genres = read_genres(movies_path)
        if genres.keys().isdisjoint(data.movies.tolist()):
            raise BadFile(f"{movies_path}: none of its movies is in {ratings_path}")
        bags["genres"] = [genres.get(movie, []) for movie in data.movies.tolist()]
    return bags, torch.from_numpy(data.ratings >= 4).float()


def batch_of(bags: Bags, chosen: NDArray[np.int64]) -> Features:
    features = {}
    for name, every in bags.items():
        picked = [every[place] for place in chosen.tolist()]
        sizes = torch.tensor([len(bag) for bag in picked], dtype=torch.int64)
        ids = torch.tensor([id for bag in picked for id in bag], dtype=torch.int64)
        features[name] = ids, sizes.cumsum(0) - sizes
    return features


def area_under_curve(scores: NDArray[np.float32], clicks: NDArray[np.float32]) -> float:
    """The chance that a click is scored above another rating, with a tie counted as a half."""
    others, hits = np.sort(scores[clicks == 0]), scores[clicks == 1]
    below = np.searchsorted(others, hits, "left") + np.searchsorted(others, hits, "right")
    return float(below.mean()) / 2 / len(others)


def from_rank_0(make: Callable[[], Any]) -> Any:
    """The other ranks wait for the result."""
    box = [make() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(box)
    return box[0]


def train(client: embank.Client, arguments: argparse.Namespace, recipe: training.Recipe) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    bags, clicks = read_examples(arguments.ratings, arguments.movies)
    order = np.random.RandomState(0).permutation(len(clicks))
    held_out, examples = np.split(order, [len(order) // 10])
    if len(clicks[held_out].unique()) < 2:
        raise BadFile(
            f"{arguments.ratings}: the tenth held out needs ratings below 4 and from 4 up"
        )
    names = {feature: f"{arguments.name}/{feature}" for feature in bags}

    def create_tables(exist_ok: bool) -> dict[str, embank.Table]:
        options = {"dim": DIM, "optimizer": recipe.optimizer, "update": embank.Sync(ranks)}
        return {
            feature: client.create_table(name, seed=seed, exist_ok=exist_ok, **options)
            for seed, (feature, name) in enumerate(names.items())
        }

    def load_or_create() -> bytes | None:
        if arguments.checkpoint:
            with contextlib.suppress(embank.NotFound):
                if extra := client.load(arguments.checkpoint):
                    return extra
                raise BadFile(f"{arguments.checkpoint} has no dense layers; pass another folder")
        create_tables(exist_ok=False)
        return None

    saved = from_rank_0(load_or_create)
    torch.manual_seed(0)
    model = ClickModel(create_tables(exist_ok=True))
    optimizers = [embank.torch.Optimizer(model), torch.optim.Adam(model.parameters(), lr=0.003)]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, recipe.epochs) for o in optimizers]
    stateful = [model, *optimizers, *schedules]
    done = 0

    def save(epoch: int) -> None:
        if arguments.checkpoint:
            extra = io.BytesIO()
            torch.save((names, epoch, [part.state_dict() for part in stateful]), extra)
            client.save(arguments.checkpoint, tables=list(names.values()), extra=extra.getvalue())

    @torch.no_grad()
    def evaluate(epoch: int) -> None:
        scores = model(batch_of(bags, held_out))
        auc = area_under_curve(scores.numpy(), clicks[held_out].numpy())
        print(f"epoch {epoch}: held-out AUC {auc:.6f}", flush=True)

    if saved:
        saved_names, done, states = torch.load(io.BytesIO(saved), weights_only=True)
        if saved_names != names:
            raise BadFile(
                f"{arguments.checkpoint} holds {', '.join(saved_names.values())}; "
                "resume with the same files and --name, or pass another --checkpoint"
            )
        for part, state in zip(stateful, states, strict=True):
            part.load_state_dict(state)
        from_rank_0(lambda: print(f"resuming after epoch {done}", flush=True))
    else:
        from_rank_0(lambda: save(0))

    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch in range(done + 1, recipe.epochs + 1):
        for batch in recipe.batches(len(examples), np.random.default_rng(epoch)):
            own = examples[batch[rank::ranks]]
            logits = parallel(batch_of(bags, own))
            loss = nn.functional.binary_cross_entropy_with_logits(
                logits, clicks[own], reduction="sum"
            )
            # Both DDP and Sync take the mean over ranks, whose shares may differ in size.
            (loss * ranks / len(batch)).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for schedule in schedules:
            schedule.step()
        if rank == 0:
            save(epoch)
            evaluate(epoch)
        dist.barrier()  # No rank updates the tables meanwhile, so the checkpoint is exact.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", help="a CSV file with the columns userId, movieId and rating")
    parser.add_argument("--movies", help="a CSV file with the columns movieId and genres, as A|B")
    parser.add_argument("--checkpoint", metavar="DIR", help="where rank 0 saves and resumes")
    arguments, recipe = training.parse_arguments(parser, "dlrm", RECIPES)
    if "RANK" not in os.environ:
        parser.error("start it with torchrun, such as: torchrun --nproc-per-node 2 dlrm.py ...")

    dist.init_process_group("gloo")
    with contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        addresses = arguments.addresses or from_rank_0(
            lambda: stack.enter_context(embank.LocalCluster(arguments.shards)).addresses
        )
        with embank.connect(addresses) as client:
            train(client, arguments, recipe)
        dist.barrier()  # A cluster that rank 0 started must outlive every rank's client.


if __name__ == "__main__":
    with training.one_line_errors():
        main()
