"""Logged requests, sent again as raw fields, score as they did in evaluation."""

import gzip
import json
from collections import defaultdict

import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import init
from ctxunits.jobs.load_store import load_store
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.jobs.train import train
from ctxunits.pipelines.history_store.entries import WAITING
from ctxunits.pipelines.history_store.key_values import Change, open_store
from ctxunits.pipelines.online.user_timeline import Timeline
from tests.jobs.serving.evaluated import evaluated_scores, gap
from tests.jobs.serving.running import replay, scores_in, serving

pytestmark = pytest.mark.slow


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


def is_tied(ranking, own):
    """Whether the user has something else at the very same time."""
    others = (e for e in own if ranking["id"] not in (e["id"], e.get("ranking")))
    return any(event["timestamp"] == ranking["timestamp"] for event in others)


def precedes_late_click(ranking, own):
    earlier = {event["id"] for event in own if event["timestamp"] < ranking["timestamp"]}
    return any(e.get("ranking") in earlier and e["id"] not in earlier for e in own)


@pytest.mark.real_data
def test_ranklens_replays_from_the_lake_and_from_raw_events(data, tmp_path):
    of_user = defaultdict(list)
    with gzip.open(data / "ranklens/events.jsonl.gz", "rt") as file:
        for event in map(json.loads, file):
            of_user[event.get("user")].append(event)
    rankings = [event for own in of_user.values() for event in own if event["event"] == "ranking"]
    tied, late = (
        [ranking for ranking in rankings if is_such(ranking, of_user[ranking["user"]])]
        for is_such in (is_tied, precedes_late_click)
    )
    assert len(tied) > 10 < len(late)
    rankings = [*tied, *late, *rankings[::250]]
    users = dict.fromkeys([None, *(ranking["user"] for ranking in rankings)])
    lines = (json.dumps(event) + "\n" for user in users for event in of_user[user])
    (tmp_path / "events.jsonl").write_text("".join(lines))
    init([str(tmp_path / "events.jsonl")], "metarank", tmp_path / "pipeline.yaml")
    config = load_config(tmp_path / "pipeline.yaml")
    (day,) = build(config).published
    train(config, tmp_path / "run", max_steps=10, warmup_steps=0, ema=0, device="cpu")
    expected = evaluated_scores(config, tmp_path / "run", day)

    scorer = Scorer(tmp_path / "run", config.output)
    for ranking in rankings:
        history = dict.fromkeys(["rankings", "interactions"], of_user[ranking["user"]])
        from_lake = scorer.score({"fields": ranking})
        from_events = scorer.score(
            {"fields": ranking, "history": history}, Timeline(config, ranking["user"])
        )
        assert gap(from_lake, expected, ranking["id"]) < 1e-4
        assert gap(from_events, expected, ranking["id"]) < 1e-4

    # Item statistics come from the lake. The store is emptied of users, so all else is the events'.
    load_store(config, str(tmp_path / "store"))
    store = open_store(str(tmp_path / "store"))
    store.swap([Change(key, None, None) for key in store.keys(-WAITING, WAITING)])
    sources = {"ranking": "rankings", "interaction": "interactions", "item": "items"}
    sample = rankings[::6]
    users = dict.fromkeys([None, *(ranking["user"] for ranking in sample)])
    events = [(int(e["timestamp"]), sources[e["event"]], e) for u in users for e in of_user[u]]
    requests = [(int(one["timestamp"]), one["id"], {"fields": one}) for one in sample]
    with serving(tmp_path / "run", "--lake", config.output, "--store", store.name) as server:
        alone = (gap(scores_in(server.post("/score", r)), expected, key) for _, key, r in requests)
        assert max(alone) > 1e-4
        assert max(replay(server, events, requests, expected)) < 1e-4
