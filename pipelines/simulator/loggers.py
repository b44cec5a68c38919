"""The rows that the shop's loggers write about a run of requests, faults included."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctxunits.pipelines.simulator.shop import CATEGORIES, DEVICES, Requests, Shop
from ctxunits.pipelines.simulator.simulation import Simulation
from ctxunits.schemas.config.base import MINUTE, SECOND

CLICK_WINDOW_MS = 30 * MINUTE
PROMPT_CLICK_MS = (SECOND, MINUTE)
LATE_CLICK_MS = (5 * MINUTE, 60 * MINUTE)
MEAN_ORDER_DELAY_MS = 120 * MINUTE
TIME = pa.timestamp("ms", "UTC")


def log_rows(
    shop: Shop, requests: Requests, first_id: int, rng: np.random.Generator
) -> dict[str, pa.Table]:
    """Returns each log's rows, and under `truth` the click probability of each logged exposure.

    The same numbers are drawn whatever the shares of faults, so changing one share leaves the
    rest of the logs as they were.
    """
    simulation = shop.simulation
    is_anonymous = rng.random(len(requests.times)) < simulation.anonymous
    request, slot = np.nonzero(requests.shown)
    item = requests.lists[request, slot]
    probability = requests.probabilities[request, slot]
    click_draw, late_draw, order_draw, loss_draw = rng.random((4, len(item)))
    clicked = shop.clicks(requests, click_draw)
    ordered = clicked & (order_draw < simulation.orders) & ~is_anonymous[request]
    logged = loss_draw >= simulation.lost_exposures
    delay = np.where(
        late_draw < simulation.late_clicks,
        rng.integers(*LATE_CLICK_MS, len(item)),
        rng.integers(*PROMPT_CLICK_MS, len(item)),
    )
    order_delay = delay + rng.exponential(MEAN_ORDER_DELAY_MS, len(item)).astype(np.int64)

    def rows(request: NDArray[np.intp], item: NDArray[np.intp], after: Any = 0) -> pa.Table:
        is_search = requests.is_search[request]
        return pa.table(
            {
                "req": first_id + request,
                "uid": pa.array(requests.users[request] + 1, mask=is_anonymous[request]),
                "sku": item + 1,
                "ts": pa.array(requests.times[request] + after, TIME),
                "surface": _names(("feed", "search"), is_search.astype(np.int8)),
                "category": _names(CATEGORIES, shop.categories[item]),
                "price": shop.prices[item],
                "query": _names(CATEGORIES, requests.queries[request], missing=~is_search),
                "device": _names(DEVICES, requests.devices[request]),
            }
        )

    exposures = rows(request, item).append_column("pos", pa.array(slot + 1, pa.int32()))
    clicks = rows(request[clicked], item[clicked], delay[clicked])
    orders = rows(request[ordered], item[ordered], order_delay[ordered])
    in_search = requests.is_search[request]
    logs = {
        "search": exposures.filter(logged & in_search).drop_columns("surface"),
        "feed": exposures.filter(logged & ~in_search).drop_columns("surface"),
        "clicks": clicks.select(["req", "uid", "sku", "ts"]),
        "orders": orders.select(["uid", "sku", "ts", "category", "price"]),
    }
    if simulation.log_candidates:
        pooled = np.arange(len(requests.times)).repeat(simulation.pool)
        logs["candidates"] = rows(pooled, requests.pools.ravel())
    logs = {
        name: _duplicated(table, simulation.duplicates, stream)
        for (name, table), stream in zip(logs.items(), rng.spawn(len(logs)), strict=True)
    }

    in_window = probability * share_in_window(simulation)
    truth = (
        exposures.select(["req", "sku", "ts"])
        .append_column("probability", pa.array(in_window, pa.float32()))
        .append_column("clicked", pa.array(clicked & (delay <= CLICK_WINDOW_MS)))
    )
    return logs | {"truth": truth.filter(logged)}


def share_in_window(simulation: Simulation) -> float:
    """Returns the share of clicks that come soon enough to be labels."""
    missed = (LATE_CLICK_MS[1] - CLICK_WINDOW_MS) / (LATE_CLICK_MS[1] - LATE_CLICK_MS[0])
    return 1 - simulation.late_clicks * missed


def _names(
    names: tuple[str, ...], codes: NDArray[Any], missing: NDArray[np.bool_] | None = None
) -> pa.Array:
    return pa.array(names).take(pa.array(codes, mask=missing))


def _duplicated(table: pa.Table, share: float, rng: np.random.Generator) -> pa.Table:
    copies = 1 + (rng.random(len(table)) < share)
    return table.take(np.arange(len(table)).repeat(copies))
