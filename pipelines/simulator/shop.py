"""The simulated shop: its catalogue, its users, and what they are shown and click.

Shapes: R requests, P candidates of a request, S slots of the longest list, D taste dimensions.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctxunits.pipelines.simulator.simulation import Simulation
from ctxunits.schemas.config.base import DAY

CATEGORIES = (
    "audio", "books", "cameras", "coffee", "garden", "kitchen",
    "outdoor", "pets", "phones", "shoes", "tools", "toys",
)  # fmt: skip
DEVICES = ("phone", "tablet", "desktop")
SEGMENTS = ("thrifty", "regular", "premium")

TASTE_DIMENSIONS = 4
TASTE_PERIOD_MS = 120 * DAY
"""A user's taste turns full circle in this time, so a month's old history says little."""
SEARCH_SHARE = 0.4
BASE_LOGIT = -1.3
RELEVANCE = 1.2
"""What an item gains from being in the category that was searched for."""
POSITION_BIAS = np.array([0.8, 0.6, 0.4])
"""The fall in logit per log position, by device."""
COMPETITION = 0.7
"""The fall in logit per unit of appeal of the other items shown."""


@dataclass(frozen=True)
class Requests:
    """R requests and what came of them."""

    times: NDArray[np.int64]  # [R]
    users: NDArray[np.intp]  # [R]
    devices: NDArray[np.intp]  # [R]
    is_search: NDArray[np.bool_]  # [R]
    queries: NDArray[np.intp]  # [R]: the category searched for, if it is a search
    pools: NDArray[np.intp]  # [R, P]
    lists: NDArray[np.intp]  # [R, S]: items by position
    shown: NDArray[np.bool_]  # [R, S]: false past the end of a list
    probabilities: NDArray[np.float64]  # [R, S]: of a click


class Shop:
    def __init__(self, simulation: Simulation, rng: np.random.Generator) -> None:
        self.simulation = simulation
        items, users = simulation.items, simulation.users

        # Items stand in order of category, so a search's pool is a stretch of the catalogue.
        self.categories = np.arange(items) * len(CATEGORIES) // items
        self.styles = _directions(rng, len(CATEGORIES))
        self.item_styles = self.styles[self.categories] + 0.3 * _directions(rng, items)
        self.qualities = rng.normal(0, 0.6, items)
        self.dearness = rng.normal(0, 1, items)
        self.prices = np.round(np.exp(3 + 0.6 * self.dearness), 2)

        activity = rng.lognormal(0, 1, users)
        self.activity = np.cumsum(activity) / activity.sum()
        self.first_tastes, self.later_tastes = 1.8 * _directions(rng, 2 * users).reshape(
            2, users, TASTE_DIMENSIONS
        )
        self.segments = rng.integers(len(SEGMENTS), size=users)
        self.eagerness = rng.normal(0, 0.5, users)

    def serve(self, times: NDArray[np.int64], rng: np.random.Generator) -> Requests:
        """Serves one request at each time."""
        count, simulation = len(times), self.simulation
        users = np.searchsorted(self.activity[:-1], rng.random(count))
        devices = rng.choice(len(DEVICES), count, p=[0.6, 0.15, 0.25])
        is_search = rng.random(count) < SEARCH_SHARE
        angles = (2 * np.pi / TASTE_PERIOD_MS * (times % TASTE_PERIOD_MS))[:, None]
        tastes = self.first_tastes[users] * np.cos(angles)
        tastes += self.later_tastes[users] * np.sin(angles)
        queries = (tastes @ self.styles.T + rng.gumbel(size=(count, len(CATEGORIES)))).argmax(1)

        pools = self._retrieve(is_search, queries, rng)
        relevant = is_search[:, None] & (self.categories[pools] == queries[:, None])
        appeal = (
            self.qualities[pools]
            + np.einsum("rpd,rd->rp", self.item_styles[pools], tastes)
            + 0.4 * (self.segments[users, None] - 1) * self.dearness[pools]
            + RELEVANCE * relevant
        )

        # The ranker that wrote the logs is a weak one, or every list would be all hits.
        scores = 0.5 * appeal + rng.gumbel(size=appeal.shape)
        ranked = np.argsort(-scores, axis=1)[:, : simulation.max_shown]
        lengths = rng.integers(simulation.min_shown, simulation.max_shown + 1, count)
        positions = np.arange(1, simulation.max_shown + 1)
        shown = positions <= lengths[:, None]
        appeal = np.take_along_axis(appeal, ranked, axis=1)
        logits = (
            BASE_LOGIT
            + self.eagerness[users, None]
            + appeal
            - COMPETITION * _rival_appeal(appeal, shown)
            - POSITION_BIAS[devices, None] * np.log(positions)
        )
        return Requests(
            times,
            users,
            devices,
            is_search,
            queries,
            pools,
            lists=np.take_along_axis(pools, ranked, axis=1),
            shown=shown,
            probabilities=1 / (1 + np.exp(-logits)),
        )

    def _retrieve(
        self, is_search: NDArray[np.bool_], queries: NDArray[np.intp], rng: np.random.Generator
    ) -> NDArray[np.intp]:
        """Draws pools [R, P] of distinct items, by strides that never go round the catalogue."""
        items, pool = self.simulation.items, self.simulation.pool
        per_category = items // len(CATEGORIES)
        starts = np.where(
            is_search,
            queries * items // len(CATEGORIES) - per_category // 2,
            rng.integers(items, size=len(queries)),
        )
        longest_stride = np.where(is_search, max(4 * per_category // pool, 1), items // pool)
        strides = rng.integers(longest_stride[:, None], size=(len(queries), pool)) + 1
        pools: NDArray[np.intp] = (starts[:, None] + strides.cumsum(axis=1)) % items
        return pools


def _directions(rng: np.random.Generator, count: int) -> NDArray[np.float64]:
    vectors = rng.normal(size=(count, TASTE_DIMENSIONS))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def _rival_appeal(appeal: NDArray[np.float64], shown: NDArray[np.bool_]) -> NDArray[Any]:
    """Returns a soft maximum of the appeal of the other items in each list; 0 for a lone item."""
    weights = np.exp(appeal) * shown
    rivals = shown.sum(axis=1, keepdims=True) - 1
    mean = (weights.sum(axis=1, keepdims=True) - weights) / np.maximum(rivals, 1)
    return np.asarray(np.log(np.where(rivals > 0, mean, 1)))
