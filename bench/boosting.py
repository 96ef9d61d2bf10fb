"""Learn the trees of `kcc.lower.search.corrections`, by gradient boosting.

Each tree is fitted to what those before it leave, and only a part of it is kept. Only differences
between the plans of one case count. All sums are of integers, so their order changes nothing.
"""

import numpy as np

from kcc.lower.search.corrections import Tree

TREES, _QUESTIONS, _KEPT = 100, 6, 0.3
_MOST_LIMITS = 24
_LARGEST_ERROR = 100
"""In thousandths. One that is larger counts as this, so that outliers count for little."""
_DOUBT = 12
"""A leaf is drawn towards 0 as if it had so many more times of average weight, all exact."""
_STEPS = 1024


def boosted(features, errors, weights, cases) -> list[Tree]:
    """All are arrays with an element for each time. `errors` are in thousandths."""
    errors, weights = np.rint(errors), np.rint(weights / weights.mean() * _STEPS) + 1
    limits = {name: _limits(values) for name, values in features.items()}
    bins = {name: np.searchsorted(limits[name], values) for name, values in features.items()}
    trees = []
    for _ in range(TREES):
        means = np.bincount(cases, errors * weights) // np.bincount(cases, weights)
        left = np.clip(errors - means[cases], -_LARGEST_ERROR, _LARGEST_ERROR) * weights
        numbers, questions = np.zeros(len(errors), int), []
        for bit in range(_QUESTIONS):
            gains = {name: _gains(numbers, 2**bit, it, left, weights) for name, it in bins.items()}
            name = max(gains, key=lambda each: gains[each].max())
            questions.append((name, int(limits[name][gains[name].argmax()])))
            numbers += (features[name] > questions[-1][1]) << bit
        sums, totals = (np.bincount(numbers, it, 2**_QUESTIONS) for it in (left, weights))
        leaves = np.rint(_KEPT * sums / (totals + _DOUBT * _STEPS)).astype(int)
        errors -= leaves[numbers]
        trees.append(Tree(tuple(questions), tuple(leaves.tolist())))
    return trees


def _limits(values):
    distinct = np.unique(values)
    if len(distinct) <= _MOST_LIMITS:
        return distinct
    return np.unique(
        np.sort(values)[np.arange(1, _MOST_LIMITS + 1) * len(values) // _MOST_LIMITS - 1]
    )


def _gains(numbers, leaves, bins, errors, weights):
    """For each limit, how much of the squared error goes if it divides every leaf."""
    width = bins.max() + 1
    sums, totals = (
        np.bincount(numbers * width + bins, it, leaves * width).reshape(leaves, width).cumsum(1)
        for it in (errors, weights)
    )
    sides = (sums, totals), (sums[:, -1:] - sums, totals[:, -1:] - totals)
    return sum(np.floor(error**2 / (weight + _DOUBT * _STEPS)).sum(0) for error, weight in sides)
