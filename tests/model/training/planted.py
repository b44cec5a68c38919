"""Logs in which one item of each list is wanted, for a reason that a model must find.

Each signal has its own domain, users and columns, so one run can be judged on several.
"""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import yaml

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.model.training.metrics import auc

SHOWN, USERS, DAYS = 4, 100, 8
START = datetime(2026, 5, 4)
FEATURES = {
    "item": {
        **dict.fromkeys(["category", "shelf", "brand", "seller", "colour", "shop"], "categorical"),
        "title": "text",
        "tags": "ids",
        "price": "numeric",
        "image": {"kind": "vector", "width": 8},
    },
    "context": {
        **dict.fromkeys(["query", "intent"], "categorical"),
        "search": "text",
        "budget": "numeric",
    },
    "user": {"city": "categorical"},
}


def _with_others(wanted, kinds, rng):
    """The wanted value, then those of the list's other items, which differ from it."""
    shifts = rng.integers(1, kinds, (len(wanted), SHOWN))
    shifts[:, 0] = 0
    return (wanted[:, None] + shifts) % kinds


def _as_text(words):
    return np.apply_along_axis(lambda text: np.array(" ".join(text), object), -1, words.astype(str))


def _around(levels, rng):
    """A price near each level, then prices well above or below it."""
    away = rng.choice([-1, 1], (len(levels), SHOWN)) * rng.uniform(0.7, 1.5, (len(levels), SHOWN))
    away[:, 0] = rng.normal(0, 0.05, len(levels))
    return np.exp(levels[:, None] + away)


def query(users, rng):
    """Its category, of 500, is the query."""
    asked = rng.integers(500, size=len(users))
    return {"query": asked, "category": _with_others(asked, 500, rng)}


def synonym(users, rng):
    """Its shelf goes with the request's intent, but their ids differ."""
    asked = rng.integers(6, size=len(users))
    return {"intent": asked + 100, "shelf": _with_others(asked, 6, rng)}


def words(users, rng):
    """Its title holds a word of the search."""
    titles = rng.integers(5000, size=(len(users), SHOWN, 4)).astype(str)
    return {
        "search": np.array([f"cheap {title[2]}" for title in titles[:, 0]]),
        "title": _as_text(titles),
    }


def paraphrase(users, rng):
    """A word of its title goes with a word of the search, but they differ."""
    asked = rng.integers(6, size=len(users))
    titles = rng.integers(100, 300, size=(len(users), SHOWN, 3))
    titles[:, :, 0] = _with_others(asked, 6, rng)
    search = np.stack([asked + 10, rng.integers(300, 400, len(users))], axis=1)
    return {"search": _as_text(search), "title": _as_text(titles)}


def local(users, rng):
    """Its shop, of 30, is the one in its user's city, but their ids differ."""
    return {"city": users % 30 + 100, "shop": _with_others(users % 30, 30, rng)}


def affordable(users, rng):
    """Its price is near the request's budget."""
    levels = rng.uniform(3, 7, len(users))
    return {"budget": np.exp(levels), "price": _around(levels, rng)}


def habit(users, rng):
    """Its price is near what its user always pays."""
    return {"price": _around(rng.uniform(3, 7, USERS)[users], rng)}


def hobby(users, rng):
    """One of its tags is the one, of 200, that its user always takes."""
    tags = rng.integers(200, 5000, size=(len(users), SHOWN, 3))
    tags[:, :, 1] = _with_others(rng.integers(200, size=USERS)[users], 200, rng)
    return {"tags": tags}


def lookalike(users, rng):
    """Its image is like those that its user took before."""
    images = rng.normal(size=(len(users), SHOWN, 8))
    images[:, 0] = rng.normal(size=(USERS, 8))[users] + 0.2 * images[:, 0]
    return {"image": images}


def follow_up(users, rng):
    """Its category, of 500, was its user's query the time before."""
    asked, earlier = rng.integers(500, size=(2, len(users)))
    for user in range(USERS):
        own = np.flatnonzero(users == user)
        earlier[own[1:]] = asked[own[:-1]]
    return {"query": asked, "category": _with_others(earlier, 500, rng)}


def favourite(users, rng):
    """Its brand, of 200, is the one that its user always takes."""
    return {"brand": _with_others(rng.integers(200, size=users.max() + 1)[users], 200, rng)}


def reorder(users, rng):
    """Its seller is that of the user's last order."""
    return {"seller": _with_others(rng.integers(30, size=len(users)), 30, rng)}


def odd(users, rng):
    """The list's other items are all of another colour."""
    return {
        "colour": _with_others(rng.integers(4, size=len(users)), 4, rng)[:, [0] + [1] * (SHOWN - 1)]
    }


def cheapest(users, rng):
    """It costs the least in its list, whose level of prices varies."""
    spread = np.sort(rng.random((len(users), SHOWN)), axis=1) + 0.3 * (np.arange(SHOWN) > 0)
    return {"price": np.exp(rng.uniform(2, 5, (len(users), 1)) + spread)}


def _log(signal, requests, rng):
    """A row for each shown item. A list's first row is the wanted item."""
    seconds = np.sort(rng.choice(np.arange(1, DAYS * 288 - 12), requests, replace=False)) * 300
    users = rng.integers(USERS, size=requests)
    columns = {
        "request": np.arange(requests),
        "user": users,
        "time": np.datetime64(START, "ms") + seconds * 1000,
        "item": rng.permutation(requests * SHOWN).reshape(requests, SHOWN),
        "is_wanted": np.tile(np.arange(SHOWN) == 0, (requests, 1)),
    } | signal(users, rng)
    rows = {
        name: values.repeat(SHOWN) if values.ndim == 1 else np.concatenate(values)
        for name, values in columns.items()
    }
    slips = rng.random(requests * SHOWN) < 0.03
    return pl.DataFrame(rows).with_columns(
        pl.selectors.array().arr.to_list(),
        pl.col("request", "user").cast(str) + signal.__name__,
        domain=pl.lit(signal.__name__),
        clicked=pl.col("is_wanted") ^ pl.Series(slips),
    )


def plant(folder, signals, requests):
    """Builds a lake. Returns its config, and the best AUC on the test day by signal's name."""
    rng = np.random.default_rng(0)
    shown = pl.concat([_log(signal, requests, rng) for signal in signals], how="diagonal")
    keys = {"user_id": "user", "item_id": "item", "time": "time"}
    sources = {
        "shown": {
            "role": "exposures",
            "path": "shown.parquet",
            "columns": keys | {"request_id": "request", "domain": "domain"},
        },
        "clicks": {
            "role": "actions",
            "path": "clicks.parquet",
            "action": "click",
            "complete": True,
            "columns": keys | {"request_id": "request"},
        },
    }
    shown.write_parquet(folder / "shown.parquet")
    shown.filter("clicked").write_parquet(folder / "clicks.parquet")
    if reorder in signals:
        orders = shown.filter("is_wanted", domain="reorder")
        earlier = pl.col("time") - timedelta(minutes=2)
        orders.select("user", "seller", earlier, item=-1).write_parquet(folder / "orders.parquet")
        sources["orders"] = {
            "role": "events",
            "path": "orders.parquet",
            "domain": "orders",
            "action": "order",
            "columns": keys,
        }
    features = {
        scope: {name: kind for name, kind in kinds.items() if name in shown.columns}
        for scope, kinds in FEATURES.items()
    }
    written = {
        "sources": sources,
        "features": features | {"derived": False},
        "history": {"max_units": 4},
    }
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    config = load_config(folder / "pipeline.yaml")
    build(config)

    tested = shown.filter(pl.col("time") >= START + timedelta(DAYS - 1))
    return config, {
        name: auc(rows["is_wanted"].cast(float).to_numpy(), rows["clicked"].to_numpy())
        for (name,), rows in tested.group_by("domain")
    }
