"""The AUC that Bayes' rule reaches on a simulation's last day, from the history that a model has.

It is told the world's rules and every item's true parameters, which a model must learn. Like a
model, it knows a request's context and pool and an item's position, but not the user's traits or
which other items were shown. It weighs imagined users by how well they explain the user's last
lists, and then serves the request to them.

It reads `max_units` lists, where a model's units include orders. It does not read `user_activity`,
whose tallies reach further back. So it is an estimate of what a model could reach, and no bound.

Shapes: N imagined users, L items of a list, P candidates.
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ctxunits.model.training.metrics import auc
from ctxunits.pipelines.simulator import Simulation
from ctxunits.pipelines.simulator.loggers import share_in_window
from ctxunits.pipelines.simulator.logs import world_of
from ctxunits.pipelines.simulator.shop import CATEGORIES, DEVICES, Shop, Users, Visits
from ctxunits.schemas.config.base import DAY

IMAGINED_USERS = 16_384
SERVINGS = 8_192
IMAGINED_POOLS = 1_000


@dataclass(frozen=True)
class Logged:
    visit: Visits
    items: NDArray[np.intp]  # [L]
    clicked: NDArray[np.bool_]  # [L]
    pool: NDArray[np.intp]  # [P]
    is_target: bool


def ceiling(folder: Path, simulation: Simulation, imagined: int = IMAGINED_USERS) -> float | None:
    shop, rng = world_of(simulation), np.random.default_rng(0)
    anyone = shop.draw_users(3 * imagined, rng)

    @cache
    def users_of(segment: int | None) -> Users:
        is_known = segment is not None
        return anyone[
            np.flatnonzero(anyone.segments == segment) if is_known else np.arange(imagined)
        ]

    @cache
    def usual_weight(
        segment: int | None, day: int, is_search: bool, query: int
    ) -> NDArray[np.float64]:
        values = day * DAY + DAY // 2, 0, is_search, query
        return _usual_weight(shop, users_of(segment), values, rng)

    scores, labels = [], []
    for user, lists in _lists_by_user(folder, simulation):
        segment = shop.users.segments[user - 1] if user and simulation.user_table else None
        users, evidence = users_of(segment), []
        first = next((n for n, logged in enumerate(lists) if logged.is_target), None)
        if first is None:
            continue
        for logged in lists[max(first - simulation.max_units, 0) :]:
            visit = logged.visit
            of_query = _query_evidence(shop, users, visit)
            if logged.is_target:
                belief = of_query + sum(evidence[-simulation.max_units :])
                scores.append(_predict(shop, users, belief, logged, rng))
                labels.append(logged.clicked)
            if user:
                kind = visit.times[0] // DAY, visit.is_search[0], visit.queries[0]
                of_list = _list_evidence(shop, users, logged, usual_weight(segment, *kind))
                evidence.append(of_query + of_list)
    return auc(np.concatenate(scores), np.concatenate(labels))


def _query_evidence(shop: Shop, users: Users, visit: Visits) -> NDArray[np.float64]:
    """Returns the logarithm of the chance that each user would search for this: [N]."""
    if not visit.is_search[0]:
        return np.zeros(len(users.segments))
    logits = shop.query_logits(users, visit.times)
    return logits[:, visit.queries[0]] - np.log(np.exp(logits).sum(1))


def _usual_weight(
    shop: Shop, users: Users, values: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Returns the ranker's mean weight of an item retrieved for a visit with these values: [N].

    The mean is over many pools, since the chance contents of one would pass for evidence.
    """
    visit, visits = (Visits(*(np.full(n, value) for value in values)) for n in (1, IMAGINED_POOLS))
    items, counts = np.unique(shop.retrieve(visits, rng), return_counts=True)
    logits = shop.ranker_logits(visit, items[None], shop.appeal(users, visit, items[None]))
    return np.asarray(np.exp(logits) @ counts / counts.sum())


def _list_evidence(
    shop: Shop, users: Users, logged: Logged, usual_weight: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Returns the logarithm of the chance that each user was shown this list and clicked so: [N].

    A history holds no unshown candidates, so each counts with the usual weight.
    """
    visit, items, length = logged.visit, logged.items[None], len(logged.items)
    appeal = shop.appeal(users, visit, items)
    weights = np.exp(shop.ranker_logits(visit, items, appeal))
    unshown = (len(logged.pool) - length) * usual_weight[:, None]
    still_to_place = weights[:, ::-1].cumsum(1)[:, ::-1] + unshown
    of_order = np.log(weights / still_to_place).sum(1)

    chances = shop.probabilities(users, visit, appeal, np.ones((1, length), bool))
    chances *= share_in_window(shop.simulation)
    return of_order + shop.log_likelihood(chances, logged.clicked)


def _predict(
    shop: Shop, users: Users, belief: NDArray[np.float64], logged: Logged, rng: np.random.Generator
) -> NDArray[np.float64]:
    """Returns each item's mean click probability over the servings that put it where it was."""
    weights = np.exp(belief - belief.max())
    servings = min(len(weights), SERVINGS)
    drawn = users[rng.choice(len(weights), servings, p=weights / weights.sum())]
    places, shown, chances = shop.show(drawn, logged.visit, logged.pool[None], rng)
    slots = np.s_[:, : len(logged.items)]
    is_alike = shown[slots] & (logged.pool[places[slots]] == logged.items)
    # One serving at the slot's mean keeps a placement that was never drawn defined.
    return ((chances[slots] * is_alike).sum(0) + chances[slots].mean(0)) / (is_alike.sum(0) + 1)


def _lists_by_user(folder: Path, simulation: Simulation) -> list[tuple[int | None, list[Logged]]]:
    logs, last_day = folder / "logs", simulation.start + timedelta(simulation.days - 1)
    shown = pl.concat(pl.read_parquet(logs / name) for name in ("search", "feed")).unique()
    pools = pl.read_parquet(logs / "candidates").group_by("req").agg(pool=pl.col("sku").unique())
    lists = (
        shown.join(pl.read_parquet(folder / "truth"), on=["req", "sku"])
        .sort("req", "pos")
        .group_by("req", "uid", "ts", "query", "device", maintain_order=True)
        .agg("sku", "clicked")
        .join(pools, on="req", maintain_order="left")
        .with_columns(ms=pl.col("ts").dt.epoch("ms"), is_target=pl.col("ts").dt.date() == last_day)
    )

    def logged(row: dict) -> Logged:
        query = CATEGORIES.index(row["query"]) if row["query"] else 0
        values = row["ms"], DEVICES.index(row["device"]), row["query"] is not None, query
        return Logged(
            Visits(*(np.array([value]) for value in values)),
            np.array(row["sku"]) - 1,
            np.array(row["clicked"]),
            np.sort(row["pool"]) - 1,
            row["is_target"],
        )

    return [
        (user, [logged(row) for row in own.iter_rows(named=True)])
        for (user,), own in lists.group_by("uid", maintain_order=True)
    ]
