"""A world of cafés, in which a click means something only beside what was shown with it.

A user takes the cheap café because the others were dear, and in a dear district takes a dear one.
What is retrieved, searched for and shown says nothing about the user: only their choices do.
Shapes are as in `shop`.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ctxunits.pipelines.simulator.shop import (
    CATEGORIES,
    RANKER_SKILL,
    Requests,
    Shop,
    Users,
    Visits,
    position_bias,
)

CHOOSING = 0.8
"""The share of lists from which one café is taken, however good or bad they all are."""
THRIFT_MEAN, THRIFT_SPREAD = 1.5, 2.0
"""Within a list, price then counts for about as much as taste. A fifth of users like it high."""
DISTRICTS = 3
"""A pool spans about this part of the catalogue in order of price: a third."""


class Cafes(Shop):
    def draw_users(self, count: int, rng: np.random.Generator) -> Users:
        users = super().draw_users(count, rng)
        return replace(users, price_liking=-rng.normal(THRIFT_MEAN, THRIFT_SPREAD, count))

    def query_logits(self, users: Users, times: NDArray[np.int64]) -> NDArray[np.float64]:
        return np.zeros((len(users.segments), len(CATEGORIES)))

    def retrieve(self, visits: Visits, rng: np.random.Generator) -> NDArray[np.intp]:
        """Draws pools [R, P] from a random stretch of the catalogue in order of price."""
        items, pool, count = self.simulation.items, self.simulation.pool, len(visits.times)
        longest_stride = max(2 * items // (DISTRICTS * pool) - 1, 1)
        steps = (rng.integers(longest_stride, size=(count, pool)) + 1).cumsum(axis=1) - 1
        starts = rng.integers(items - steps[:, -1:])
        # Shuffled, or the order of the candidates' log would tell which are the cheapest.
        return rng.permuted(np.argsort(self.dearness)[starts + steps], axis=1)

    def ranker_logits(
        self, visits: Visits, items: NDArray[np.intp], appeal: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        return RANKER_SKILL * (self.qualities[items] + self.relevance(visits, items))

    def probabilities(
        self, users: Users, visits: Visits, appeal: NDArray[np.float64], shown: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        weights = np.exp(appeal - position_bias(visits, appeal.shape[1])) * shown
        return np.asarray(CHOOSING * weights / weights.sum(axis=1, keepdims=True))

    def clicks(self, requests: Requests, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        """A list's first draw picks at most one of its items."""
        lengths = requests.shown.sum(axis=1)
        is_reached = draws[lengths.cumsum() - lengths, None] < requests.probabilities.cumsum(axis=1)
        return np.asarray(np.diff(is_reached, axis=1, prepend=False)[requests.shown])

    def log_likelihood(
        self, probabilities: NDArray[np.float64], clicked: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        taken = probabilities[:, clicked].sum(1) if clicked.any() else 1 - probabilities.sum(1)
        return np.asarray(np.log(taken))
