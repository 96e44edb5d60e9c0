"""Top-k by NumPy, in float64 and with a full sort."""

import numpy as np


def scores_by_formula(queries, rows, metric):
    queries, rows = np.asarray(queries, np.float64), np.asarray(rows, np.float64)
    if metric == "l2":
        return np.array([np.square(rows - query).sum(axis=1) for query in queries])
    products = np.array([(rows * query).sum(axis=1) for query in queries])
    if metric == "dot":
        return products
    norms = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    return products / np.where(norms > 0, norms, 1)


def best_by_sorting(queries, ids, rows, k, metric="dot", exclude=None):
    sign = 1 if metric == "l2" else -1
    best_ids = np.full((len(queries), k), -1)
    best_scores = np.full((len(queries), k), sign * np.inf)
    for number, scores in enumerate(scores_by_formula(queries, rows, metric)):
        order = np.lexsort((ids, sign * scores))
        if exclude is not None:
            order = order[~np.isin(ids[order], list(exclude[number]))]
        best = order[:k]
        best_ids[number, : len(best)] = ids[best]
        best_scores[number, : len(best)] = scores[best]
    return best_ids, best_scores
