"""The simulated shop: its catalogue, its users, and what they are shown and click.

Shapes: R requests, P candidates of a request, S slots of the longest list, D taste dimensions.
"""

from dataclasses import dataclass, fields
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
RANKER_SKILL = 0.5
"""The ranker that wrote the logs is a weak one, or every list would be all hits."""


@dataclass(frozen=True)
class Users:
    """The traits of R users. Only the segment is ever logged."""

    first_tastes: NDArray[np.float64]  # [R, D]
    later_tastes: NDArray[np.float64]  # [R, D]: a quarter of a turn later
    segments: NDArray[np.int64]  # [R]
    eagerness: NDArray[np.float64]  # [R]
    price_liking: NDArray[np.float64]  # [R]: the gain in appeal per unit of dearness

    def __getitem__(self, rows: NDArray[np.intp]) -> "Users":
        return Users(*(getattr(self, trait.name)[rows] for trait in fields(self)))

    def tastes(self, times: NDArray[np.int64]) -> NDArray[np.float64]:
        angles = (2 * np.pi / TASTE_PERIOD_MS * (times % TASTE_PERIOD_MS))[:, None]
        return np.asarray(self.first_tastes * np.cos(angles) + self.later_tastes * np.sin(angles))


@dataclass(frozen=True)
class Visits:
    """What is known of R requests before anything is retrieved. One row may stand for all."""

    times: NDArray[np.int64]  # [R]
    devices: NDArray[np.intp]  # [R]
    is_search: NDArray[np.bool_]  # [R]
    queries: NDArray[np.intp]  # [R]: the category searched for, if it is a search


@dataclass(frozen=True)
class Requests(Visits):
    """R requests and what came of them."""

    users: NDArray[np.intp]  # [R]
    pools: NDArray[np.intp]  # [R, P]
    lists: NDArray[np.intp]  # [R, S]: items by position
    shown: NDArray[np.bool_]  # [R, S]: false past the end of a list
    probabilities: NDArray[np.float64]  # [R, S]: of a click


class Shop:
    """Each rule is a method, so that another world can change it and Bayes' rule can read it."""

    def __init__(self, simulation: Simulation, rng: np.random.Generator) -> None:
        self.simulation = simulation
        items = simulation.items

        # Items stand in order of category, so a search's pool is a stretch of the catalogue.
        self.categories = np.arange(items) * len(CATEGORIES) // items
        self.styles = _directions(rng, len(CATEGORIES))
        self.item_styles = self.styles[self.categories] + 0.3 * _directions(rng, items)
        self.qualities = rng.normal(0, 0.6, items)
        self.dearness = rng.normal(0, 1, items)
        self.prices = np.round(np.exp(3 + 0.6 * self.dearness), 2)

        activity = rng.lognormal(0, 1, simulation.users)
        self.activity = np.cumsum(activity) / activity.sum()
        self.users = self.draw_users(simulation.users, rng)

    def serve(self, times: NDArray[np.int64], rng: np.random.Generator) -> Requests:
        """Serves one request at each time."""
        count = len(times)
        numbers = np.searchsorted(self.activity[:-1], rng.random(count))
        users = self.users[numbers]
        devices = rng.choice(len(DEVICES), count, p=[0.6, 0.15, 0.25])
        is_search = rng.random(count) < SEARCH_SHARE
        noise = rng.gumbel(size=(count, len(CATEGORIES)))
        queries = (self.query_logits(users, times) + noise).argmax(1)
        visits = Visits(times, devices, is_search, queries)

        pools = self.retrieve(visits, rng)
        places, shown, probabilities = self.show(users, visits, pools, rng)
        return Requests(
            **vars(visits),
            users=numbers,
            pools=pools,
            lists=np.take_along_axis(pools, places, axis=1),
            shown=shown,
            probabilities=probabilities,
        )

    def show(
        self, users: Users, visits: Visits, pools: NDArray[np.intp], rng: np.random.Generator
    ) -> tuple[NDArray[np.intp], NDArray[np.bool_], NDArray[np.float64]]:
        """Returns each slot's place in the pool, whether it is shown, and its click probability."""
        fewest, most = self.simulation.min_shown, self.simulation.max_shown
        appeal = self.appeal(users, visits, pools)
        scores = self.ranker_logits(visits, pools, appeal) + rng.gumbel(size=appeal.shape)
        places = np.argsort(-scores, axis=1)[:, :most]
        shown = np.arange(most) < rng.integers(fewest, most + 1, len(appeal))[:, None]
        appeal = np.take_along_axis(appeal, places, axis=1)
        return places, shown, self.probabilities(users, visits, appeal, shown)

    def draw_users(self, count: int, rng: np.random.Generator) -> Users:
        first, later = 1.8 * _directions(rng, 2 * count).reshape(2, count, TASTE_DIMENSIONS)
        segments = rng.integers(len(SEGMENTS), size=count)
        price_liking = 0.4 * (segments - 1).astype(np.float64)
        return Users(first, later, segments, rng.normal(0, 0.5, count), price_liking)

    def query_logits(self, users: Users, times: NDArray[np.int64]) -> NDArray[np.float64]:
        """Returns the logits of the category that each user would search for."""
        return users.tastes(times) @ self.styles.T

    def retrieve(self, visits: Visits, rng: np.random.Generator) -> NDArray[np.intp]:
        """Draws pools [R, P] of distinct items, by strides that never go round the catalogue."""
        items, pool, count = self.simulation.items, self.simulation.pool, len(visits.times)
        per_category = items // len(CATEGORIES)
        starts = np.where(
            visits.is_search,
            visits.queries * items // len(CATEGORIES) - per_category // 2,
            rng.integers(items, size=count),
        )
        longest_stride = np.where(visits.is_search, max(4 * per_category // pool, 1), items // pool)
        strides = rng.integers(longest_stride[:, None], size=(count, pool)) + 1
        pools: NDArray[np.intp] = (starts[:, None] + strides.cumsum(axis=1)) % items
        return pools

    def appeal(self, users: Users, visits: Visits, items: NDArray[np.intp]) -> NDArray[np.float64]:
        appeal: NDArray[np.float64] = (
            self.qualities[items]
            + np.einsum("rpd,rd->rp", self.item_styles[items], users.tastes(visits.times))
            + users.price_liking[:, None] * self.dearness[items]
            + self.relevance(visits, items)
        )
        return appeal

    def relevance(self, visits: Visits, items: NDArray[np.intp]) -> NDArray[np.float64]:
        is_relevant = visits.is_search[:, None] & (
            self.categories[items] == visits.queries[:, None]
        )
        return np.where(is_relevant, RELEVANCE, 0.0)

    def ranker_logits(
        self, visits: Visits, items: NDArray[np.intp], appeal: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """Returns what the logging ranker sorts by, before its Gumbel noise."""
        return RANKER_SKILL * appeal

    def probabilities(
        self, users: Users, visits: Visits, appeal: NDArray[np.float64], shown: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Returns the probability of a click in each slot, from its item's appeal [R, S]."""
        logits = (
            BASE_LOGIT
            + users.eagerness[:, None]
            + appeal
            - COMPETITION * _rival_appeal(appeal, shown)
            - position_bias(visits, appeal.shape[1])
        )
        return np.asarray(1 / (1 + np.exp(-logits)))

    def clicks(self, requests: Requests, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Returns whether each shown item is clicked, given a uniform draw for each."""
        return draws < requests.probabilities[requests.shown]

    def log_likelihood(
        self, probabilities: NDArray[np.float64], clicked: NDArray[np.bool_]
    ) -> NDArray[np.float64]:
        """Returns the logarithm of the chance of one list's clicks [S] under each row [R, S]."""
        return np.asarray(np.log(np.where(clicked, probabilities, 1 - probabilities)).sum(1))


def position_bias(visits: Visits, slots: int) -> NDArray[np.float64]:
    """Returns the fall in logit at each slot: [R, S]."""
    return np.asarray(POSITION_BIAS[visits.devices, None] * np.log(np.arange(1, slots + 1)))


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
