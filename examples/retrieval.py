"""Predict the next movie that a user rates, from the ones before it.

    python examples/retrieval.py ratings.csv

The latest movie asks which of the recent ones matter, and attention pools those into one vector.
Sampled softmax trains that vector to pick the next movie out of a few drawn at random. No row
crosses the network while training. Each user's last ratings are held out.
"""

import argparse
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import embank
from ratings import Ratings, read_ratings
from training import Recipe, connect, one_line_errors, parse_arguments

DIM = 32
RECENT = 20  # The movies in a history.
NEGATIVES = 100  # Sampled for each example.
HELD_OUT = 5  # The last ratings of each user.
TOP = 10  # The k of recall@k.
RECIPES = {
    "rprop": Recipe(embank.optim.Rprop.minibatch(lr=0.05), batch=4096, epochs=2),
    "adagrad": Recipe(embank.optim.Adagrad(lr=0.1), batch=1024, epochs=1),
}
Integers = NDArray[np.int64]


class Events(NamedTuple):
    """The ratings by user and then by time, with movies numbered from 0."""

    movies: Integers
    before: Integers  # How many ratings the user made before this one,
    after: Integers  # and after it.

    def histories(self, events: Integers) -> Integers:
        """The recent movies before each event, latest first, padded with -1."""
        back = np.arange(1, RECENT + 1)
        earlier = self.movies[np.maximum(events[:, None] - back, 0)]
        return np.where(back <= self.before[events, None], earlier, -1)


def in_time_order(ratings: Ratings, rng: np.random.Generator) -> Events:
    places = np.arange(len(ratings.users))
    times = places if ratings.timestamps is None else ratings.timestamps
    # Ties are shuffled: a file sorted by movie would otherwise give the next one away.
    order = np.lexsort((rng.permutation(places), times, ratings.users))
    users = ratings.users[order]
    movies = np.unique(ratings.movies[order], return_inverse=True)[1]
    first, end = (np.searchsorted(users, users, side) for side in ("left", "right"))
    return Events(movies, places - first, end - places - 1)


class Model:
    def __init__(self, client: embank.Client, name: str, recipe: Recipe) -> None:
        self.client = client
        self.queries, self.inputs, self.outputs = (
            client.create_table(
                f"{name}.{part}", dim=DIM, optimizer=recipe.optimizer, exist_ok=False
            )
            for part in ("queries", "inputs", "outputs")
        )

    def pool(self, histories: Integers) -> tuple[embank.Lookup, embank.Lookup]:
        (query,) = self.client.lookup(embank.Rows(self.queries, histories[:, 0]))
        return query, self.inputs.attention_bag(query.values, histories, padding_idx=-1)

    def step(self, histories: Integers, candidates: Integers, bias: NDArray[np.float64]) -> float:
        """One update. The first candidate of each history is the right one."""
        query, user = self.pool(histories)
        scores = self.outputs.candidate_softmax(user.values, candidates, log=True, bias=bias)
        d_scores = np.zeros_like(scores.values)
        d_scores[:, 0] = -1
        d_user = scores.input_gradient(d_scores)
        d_query = user.input_gradient(d_user)
        self.client.push(scores.gradient(d_scores), user.gradient(d_user), query.gradient(d_query))
        return -float(scores.values[:, 0].sum())


def train(
    model: Model, events: Events, counts: Integers, recipe: Recipe, rng: np.random.Generator
) -> None:
    examples = np.flatnonzero((events.before > 0) & (events.after >= HELD_OUT))
    chances = np.sqrt(counts + 1) / np.sqrt(counts + 1).sum()
    for epoch in range(1, recipe.epochs + 1):
        loss = 0.0
        for places in recipe.batches(len(examples), rng):
            batch = examples[places]
            right = events.movies[batch, None]
            wrong = rng.choice(len(counts), (len(batch), NEGATIVES), p=chances)
            candidates = np.hstack([right, wrong])
            bias = -np.log(chances)[candidates]  # Corrects for sampling popular movies more often.
            bias[:, 1:][wrong == right] = -np.inf
            loss += model.step(events.histories(batch), candidates, bias)
        print(f"epoch {epoch}: loss {loss / len(examples):.3f}", flush=True)


def is_hit(scores: NDArray[np.floating], events: Events, event: int) -> bool:
    """Whether the event's movie is among the best that the user had not rated yet."""
    rivals = scores >= scores[events.movies[event]]
    rivals[events.movies[event - events.before[event] : event + 1]] = False
    return int(rivals.sum()) < TOP


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict the next movie that a user rates.")
    parser.add_argument("ratings", help="a file with columns userId, movieId, rating, timestamp")
    arguments, recipe = parse_arguments(parser, "retrieval", RECIPES)
    rng = np.random.default_rng(0)
    events = in_time_order(read_ratings(arguments.ratings), rng)
    if events.after.max() <= HELD_OUT:
        raise SystemExit(f"error: {arguments.ratings}: some user must have {HELD_OUT + 2} ratings")
    counts = np.bincount(events.movies[events.after >= HELD_OUT], minlength=events.movies.max() + 1)
    tests = np.flatnonzero((events.before > 0) & (events.after < HELD_OUT))

    with connect(arguments) as client:
        model = Model(client, arguments.name, recipe)
        train(model, events, counts, recipe, rng)
        users = model.pool(events.histories(tests))[1].values
        movies = model.outputs.read(np.arange(len(counts)))

    hits = [is_hit(movies @ user, events, test) for user, test in zip(users, tests, strict=True)]
    popularity = counts + rng.random(len(counts))  # Ties are broken at random.
    popular_hits = [is_hit(popularity, events, test) for test in tests]
    print(f"recall@{TOP} on {len(tests)} held-out ratings")
    print(f"  attention and sampled softmax: {np.mean(hits):.4f}")
    print(f"  the most popular movies:       {np.mean(popular_hits):.4f}")


if __name__ == "__main__":
    with one_line_errors():
        main()
