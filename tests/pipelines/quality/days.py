"""Units and ledgers of made-up days, with no logs or engine behind them."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.quality.baseline import JudgedDay, choose_baseline
from ctxunits.pipelines.quality.day import summarize
from ctxunits.pipelines.quality.gate import Gate
from ctxunits.pipelines.quality.metrics import measure
from ctxunits.pipelines.quality.verdict import Verdict
from ctxunits.pipelines.stages.days import day_start
from ctxunits.schemas.config.base import DAY, HOUR
from ctxunits.schemas.tables import LEDGER

TODAY = date(2026, 3, 10)
IDS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}


def make_config(more_sources=(), **sections):
    sources = {
        "shown": {"role": "exposures", "path": "shown.csv", "columns": IDS},
        "clicks": {"role": "actions", "path": "clicks.csv", "action": "click", "columns": IDS},
    }
    features = {"item": {"price": "numeric"}, "context": {"device": "categorical"}}
    return parse_config({"sources": sources | dict(more_sources), "features": features, **sections})


def make_units(
    day=TODAY,
    requests=3000,
    *,
    length=6,
    rate=0.1,
    domains=("feed", "search"),
    hours=24,
    lost_hours=(),
    clicked_hours=24,
    price=20.0,
    priced=1.0,
    signed_in=1.0,
    step=1,
):
    random = np.random.default_rng([day.toordinal(), requests])
    offset = random.integers(0, hours * DAY // 24, requests)
    offset = offset[~np.isin(offset // HOUR, lost_hours)]
    requests = len(offset)
    time = day_start(day, "UTC") + offset
    owner = np.repeat(np.arange(requests), length)
    clicked = (random.random(len(owner)) < rate) & (offset[owner] < clicked_hours * DAY // 24)
    items = {
        "item_id": random.integers(0, 50, len(owner)).astype(str),
        "time": time[owner],
        "position": np.tile(1 + step * np.arange(length, dtype=np.int32), requests),
        "action_click": pa.array(time[owner] + 5000, mask=~clicked),
        "masked_click": np.zeros(len(owner), bool),
        "feature_price": pa.array(
            price * random.lognormal(size=len(owner)), mask=random.random(len(owner)) >= priced
        ),
    }
    rows = pa.StructArray.from_arrays(list(items.values()), list(items))
    starts = np.arange(requests + 1, dtype=np.int32)
    users = random.integers(0, 500, requests)
    return pa.table(
        {
            "day": pa.array([day] * requests, pa.date32()),
            "user_hash": (users - 250) * 2**55,
            "user_id": pa.array(users.astype(str), mask=random.random(requests) >= signed_in),
            "request_id": np.arange(requests).astype(str),
            "domain": random.choice(domains, requests),
            "time": time,
            "event": np.zeros(requests, bool),
            "target": np.ones(requests, bool),
            "feature_device": random.choice(["phone", "desk"], requests),
            "items": pa.ListArray.from_arrays(starts * length, rows),
            "candidates": pa.ListArray.from_arrays(starts * 0, rows.slice(0, 0)),
        }
    )


def make_day(day=TODAY, requests=3000, *, entries=None, as_of=None, **traits):
    """A day's metrics. `entries` changes a ledger in which every row was kept."""
    metrics = measure(make_units(day, requests, **traits), make_config())
    as_of = as_of or day_start(max(day, TODAY), "UTC") + 2 * DAY
    counted = summarize(day, as_of, metrics, LEDGER.empty_table())
    kept = {"shown": counted.total("shown"), "clicks": counted.total("acted")}
    rows = {(source, entry): int(n) for source, n in kept.items() for entry in ("read", "kept")}
    ledger = [
        {"day": day, "source": source, "entry": entry, "rows": n}
        for (source, entry), n in (rows | (entries or {})).items()
    ]
    made = summarize(day, as_of, metrics, pa.Table.from_pylist(ledger, LEDGER))
    made.metrics["logged"] = {"shown": made.counts("shown"), "clicks": made.counts("acted")}
    return made


def accepted(days):
    """These days' metrics, as if each had passed."""
    return {
        day: JudgedDay(metrics, Verdict(day, (), {"requests": {"": metrics.total("targets")}}))
        for day, metrics in days.items()
    }


def judge(day, earlier=None, override=None, config=None, **quality):
    """The day's verdict, after `earlier` days that all passed."""
    return judge_after(
        day, accepted(earlier or {}), override, config or make_config(quality=quality)
    )


def judge_after(day, judged, override, config):
    def read(highest):
        units = make_units()
        return units.filter(pc.less_equal(units["user_hash"], highest))

    baseline = choose_baseline(day.day, judged, config.quality)
    return Gate(config).judge(day, baseline, override, read)


def judge_in_turn(days, overridden=(), config=None):
    """Each day's verdict after those before it. `overridden` has places in `days`."""
    judged = {}
    for place, day in enumerate(days):
        override = "as it should be" if place in overridden else None
        verdict = judge_after(day, judged, override, config or make_config())
        judged[day.day] = JudgedDay(day, verdict)
    return [day.verdict for day in judged.values()]


def failed(verdict, severity):
    return {finding.check for finding in verdict.findings if finding.severity == severity}


def week_before(**traits):
    days = [TODAY - timedelta(days=n) for n in range(1, 8)]
    return {day: make_day(day, **traits) for day in days}
