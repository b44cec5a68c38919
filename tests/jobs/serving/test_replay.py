"""Logged requests, sent again as raw fields, score as they did in evaluation."""

import gzip
import json
from collections import defaultdict

import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import init
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.jobs.serving.timeline import Timeline
from ctxunits.jobs.train import train
from tests.jobs.serving.evaluated import evaluated_scores, gap


@pytest.fixture(scope="module")
def expected(shop):
    return evaluated_scores(shop.config, shop.run, "2026-03-03")


def test_the_replayed_requests_have_ties_and_late_clicks(shop):
    requests = pl.concat(rows.head(1) for rows in shop.afternoon()).select("uid", "req", "ts")
    assert requests.drop_nulls().select("uid", "ts").is_duplicated().any()
    assert requests["uid"].has_nulls()
    clicks = shop.logs["clicks"].join(requests, on="req", suffix="_shown")
    later = clicks.join(requests, on="uid", suffix="_next").filter(
        pl.col("ts_next") > pl.col("ts_shown")
    )
    assert (later["ts"] == later["ts_next"]).any()
    assert (later["ts"] > later["ts_next"]).any()


def test_an_earlier_lake_and_the_newer_rows_give_evaluations_scores(shop, scorer, expected):
    with_rows, without = [], []
    for rows in shop.afternoon():
        request = shop.request(rows, scorer.lake.until)
        with_rows.append(gap(scorer.score(request), expected, rows["req"][0]))
        without.append(gap(scorer.score(request | {"history": {}}), expected, rows["req"][0]))
    assert len(with_rows) > 30
    assert max(with_rows) < 1e-4 < max(without)


def test_a_lake_that_holds_the_future_gives_evaluations_scores(shop, expected):
    scorer = Scorer(shop.run, shop.config.output)
    for rows in shop.afternoon():
        scores = scorer.score({"fields": {}, "candidates": rows})
        assert gap(scores, expected, rows["req"][0]) < 1e-4


@pytest.mark.real_data
def test_ranklens_replays_from_the_lake_and_from_raw_events(data, tmp_path):
    with gzip.open(data / "ranklens/events.jsonl.gz", "rt") as file:
        events = [json.loads(line) for line in file]
    events = [event for event in events if event.get("user", "0").startswith("0")]
    (tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    init([str(tmp_path / "events.jsonl")], "metarank", tmp_path / "pipeline.yaml")
    config = load_config(tmp_path / "pipeline.yaml")
    (day,) = build(config).published
    train(config, tmp_path / "run", max_steps=10, warmup_steps=0, ema=0, device="cpu")
    expected = evaluated_scores(config, tmp_path / "run", day)

    of_user = defaultdict(list)
    for event in events:
        of_user[event.get("user")].append(event)
    scorer = Scorer(tmp_path / "run", config.output)
    rankings = [event for event in events if event["event"] == "ranking"][-60:]
    late_clicks = 0
    for ranking in rankings:
        own = of_user[ranking["user"]]
        from_lake = scorer.score({"fields": ranking})
        history = {"rankings": own, "interactions": own}
        from_events = scorer.score(
            {"fields": ranking, "history": history}, Timeline(config, ranking["user"])
        )
        assert gap(from_lake, expected, ranking["id"]) < 1e-4
        assert gap(from_events, expected, ranking["id"]) < 1e-4
        earlier = {event["id"] for event in own if event["timestamp"] < ranking["timestamp"]}
        late_clicks += any(e.get("ranking") in earlier and e["id"] not in earlier for e in own)
    assert late_clicks
