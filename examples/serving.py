"""Use a trained model: recommend movies, keep a serving cluster current, and forget a user.

    python examples/serving.py ratings.csv

Each user and each movie has a row, trained so that a user's row scores the movies that they rated
above others drawn at random. After each epoch, a second cluster takes just the rows that changed.
Recommendations come from that cluster, by `top_k`. A fifth of the ratings are held out.
"""

import argparse
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

import embank
from ratings import read_ratings
from training import Recipe, connect, one_line_errors, parse_arguments

DIM = 32
NEGATIVES = 30  # Sampled for each example.
HELD_OUT = 0.2  # The share of the ratings.
TOP = 10  # The k of recall@k.
RECIPES = {"adagrad": Recipe(embank.optim.Adagrad(lr=0.1), batch=1024, epochs=4)}
Integers = NDArray[np.int64]


class Copy:
    """A frozen table on another cluster, which follows a table that is being trained."""

    def __init__(self, source: embank.Table, serving: embank.Client) -> None:
        self.source = source
        self.serving = serving
        self.table = self._create(source.name)
        self.cursor: str | None = None

    def catch_up(self) -> int:
        """Returns how many rows it took."""
        changes = self.source.changes(since=self.cursor)
        # Every row comes, and all others must go. So fill a new table while the old one serves.
        target = self._create(f"{self.table.name}.next") if changes.full else self.table
        count = 0
        for ids, values in changes:
            target.write(ids, values)
            count += len(ids)
        target.delete(changes.deleted)
        if changes.full:
            self.serving.rename_table(target.name, self.table.name, replace=True)
        self.cursor = changes.cursor
        return count

    def _create(self, name: str) -> embank.Table:
        return self.serving.create_table(
            name, dim=self.source.dim, optimizer=None, unknown="zeros", exist_ok=False
        )


def step(
    client: embank.Client, tables: list[embank.Table], users: Integers, candidates: Integers
) -> float:
    """One update. The first candidate of each user is the movie that they rated."""
    (user,) = client.lookup(embank.Rows(tables[0], users))
    scores = tables[1].candidate_softmax(user.values, candidates, log=True)
    d_scores = np.zeros_like(scores.values)
    d_scores[:, 0] = -1
    client.push(scores.gradient(d_scores), user.gradient(scores.input_gradient(d_scores)))
    return -float(scores.values[:, 0].sum())


def by_user(pairs: Integers) -> dict[int, set[int]]:
    movies = defaultdict(set)
    for user, movie in pairs.tolist():
        movies[user].add(movie)
    return dict(movies)


def recall(recommended: dict[int, list[int]], held_out: dict[int, set[int]]) -> float:
    """The mean share of a user's held-out movies that were recommended, of as many as could be."""
    shares = [
        len(held_out[user].intersection(movies)) / min(TOP, len(held_out[user]))
        for user, movies in recommended.items()
    ]
    return float(np.mean(shares))


def report_recall(
    users: embank.Table, movies: embank.Table, train: Integers, test: Integers
) -> None:
    seen, held_out = by_user(train), by_user(test)
    known = sorted(held_out.keys() & seen.keys())
    ids, scores = movies.top_k(users.read(known), TOP, exclude=[seen[user] for user in known])
    found = {user: ids[n, np.isfinite(scores[n])].tolist() for n, user in enumerate(known)}
    rated, counts = np.unique(train[:, 1], return_counts=True)
    ranking = rated[np.argsort(-counts, kind="stable")].tolist()
    popular = {user: [m for m in ranking if m not in seen[user]][:TOP] for user in known}
    print(f"recall@{TOP} for {len(known)} users")
    print(f"  top_k on the serving cluster: {recall(found, held_out):.4f}")
    print(f"  the most popular movies:      {recall(popular, held_out):.4f}")


def forget(user: int, client: embank.Client, copy: Copy) -> None:
    """Call it once the user is out of the training data, or the next push stores the row again."""
    deleted = copy.source.delete([user])
    client.purge()
    copy.catch_up()
    copy.serving.purge()
    left = [int(table.contains([user]).sum()) for table in (copy.source, copy.table)]
    print(f"user {user}: deleted {deleted} row; {left[0]} left in training, {left[1]} in serving")


def main() -> None:
    parser = argparse.ArgumentParser(description="Recommend, publish changes, and forget a user.")
    parser.add_argument("ratings", help="a file with columns userId, movieId and rating")
    parser.add_argument("--forget", type=int, metavar="USER", help="default: the first in the file")
    arguments, recipe = parse_arguments(parser, "serving", RECIPES)
    rng = np.random.default_rng(0)
    ratings = read_ratings(arguments.ratings)
    pairs = np.unique(np.stack([ratings.users, ratings.movies], axis=1), axis=0)
    is_held_out = rng.random(len(pairs)) < HELD_OUT
    train, test = pairs[~is_held_out], pairs[is_held_out]
    if not np.isin(test[:, 0], train[:, 0]).any():
        raise SystemExit(f"error: {arguments.ratings}: too few ratings to hold some out")
    catalogue = np.unique(train[:, 1])

    with (
        connect(arguments) as client,
        embank.LocalCluster(1) as second,
        embank.connect(second.addresses) as serving,
    ):
        tables = [
            client.create_table(
                f"{arguments.name}.{part}", dim=DIM, optimizer=recipe.optimizer, exist_ok=False
            )
            for part in ("users", "movies")
        ]
        users, movies = copies = [Copy(table, serving) for table in tables]
        for epoch in range(1, recipe.epochs + 1):
            loss = 0.0
            for places in recipe.batches(len(train), rng):
                wrong = rng.choice(catalogue, (len(places), NEGATIVES))
                candidates = np.hstack([train[places, 1:], wrong])
                loss += step(client, tables, train[places, 0], candidates)
            published = sum(copy.catch_up() for copy in copies)
            print(f"epoch {epoch}: loss {loss / len(train):.3f}, {published:,} rows published")
        report_recall(users.table, movies.table, train, test)
        user = int(ratings.users[0]) if arguments.forget is None else arguments.forget
        forget(user, client, users)


if __name__ == "__main__":
    with one_line_errors():
        main()
