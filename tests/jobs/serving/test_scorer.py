import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import fsspec
import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.serving.requests import Request
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.request_reader import MAX_ROWS
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.schemas.errors import ConfigError, InputError


def changed(request, **fields):
    return request | {"fields": request["fields"] | fields}


def nested(depth):
    return [nested(depth - 1)] if depth else 1


@pytest.mark.parametrize("user", [1, "never seen", None])
@pytest.mark.parametrize("count", [1, 9, 500])
def test_any_user_and_any_unseen_candidates_are_scored(scorer, small_request, user, count):
    items = [f"new {number}" for number in range(count)]
    request = changed(small_request, uid=user) | {"candidates": [{"sku": item} for item in items]}
    scores = scorer.score(request)
    assert scores.item_ids == items
    assert scores.exposure.shape == scores.click_at(2).shape == (count,)
    assert ((scores.click > 0) & (scores.click < 1)).all()
    np.testing.assert_array_equal(scores.click_at(10_000), scores.click[:, -1])


def test_scores_come_back_in_the_callers_order_with_repeats(scorer, small_request):
    rows = [{"sku": item, "price": item / 2} for item in range(30)]
    order = [*np.random.default_rng(0).permutation(30), 4, 4]
    plain = scorer.score(small_request | {"candidates": rows})
    shuffled = scorer.score(small_request | {"candidates": [rows[place] for place in order]})
    assert len(np.unique(plain.exposure)) == 30
    np.testing.assert_array_equal(shuffled.click, plain.click[order])


def test_the_types_of_a_requests_values_change_nothing(scorer, small_request):
    time = datetime(2026, 3, 3, 18, tzinfo=UTC)
    frame = pl.DataFrame({"sku": [1, 2], "price": [3.5, 8.0]})
    loose = [{"sku": " 1", "price": np.float32(3.5)}, {"sku": np.int64(2), "price": "8"}]
    for request in (
        Request(small_request["fields"] | {"ts": time, "uid": "1"}, frame),
        changed(small_request, ts=time.timestamp(), uid=1.0) | {"candidates": loose},
    ):
        np.testing.assert_array_equal(
            scorer.score(request).click, scorer.score(small_request).click
        )


def test_a_candidates_own_fields_hide_none_that_it_shares(scorer, small_request):
    first, second = small_request["candidates"]
    sparse = changed(small_request, price=second["price"]) | {
        "candidates": [first | {"seller": {"uid": 5}}, {"sku": second["sku"]}],
        "history": None,
    }
    np.testing.assert_array_equal(scorer.score(sparse).click, scorer.score(small_request).click)


def test_nan_is_missing_as_it_is_in_a_log(scorer, small_request):
    scores = (scorer.score(changed(small_request, uid=v, device=v)).click for v in (np.nan, None))
    np.testing.assert_array_equal(*scores)


def test_what_came_of_a_request_changes_nothing(scorer, small_request):
    request = small_request | {"source": "feed"}
    outcomes = [row | {"pos": 0, "watched": 99} for row in request["candidates"]]
    logged = scorer.score(request | {"candidates": outcomes})
    np.testing.assert_array_equal(logged.click, scorer.score(request).click)


def test_a_table_row_in_the_request_wins_over_the_lakes(scorer, small_request):
    tables = {"items": [{"sku": 1, "ts": "2026-03-03T17:00:00Z", "tags": ["sale"], "scores": [2]}]}
    inline = [small_request["candidates"][0] | {"tags": ["sale"], "scores": [2]}]
    inline.append(small_request["candidates"][1])
    sent = scorer.score(small_request | {"tables": tables}).click
    np.testing.assert_array_equal(sent, scorer.score(small_request | {"candidates": inline}).click)
    assert not np.array_equal(sent, scorer.score(small_request).click)


def test_a_rows_own_ids_do_not_take_the_weights_of_the_tables(scorer, small_request):
    encoded = scorer.encoder.encode(changed(small_request, uid=None, tags=["a", "b"]))
    assert encoded.batch.items.features["tags"].weights.tolist() == [1, 1, 1, 1]


@pytest.mark.slow
def test_threads_get_the_scores_of_one(shop):
    scorer = Scorer(shop.run, shop.morning_lake)
    requests = [shop.request(rows, scorer.lake.until) for rows in shop.afternoon()[:16]]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(scorer.score, requests))
    for request, scores in zip(requests, together, strict=True):
        np.testing.assert_allclose(scores.click, scorer.score(request).click, atol=1e-6)


def test_a_refresh_takes_up_a_later_build(shop, tmp_path):
    lake = shutil.copytree(shop.morning_lake, tmp_path / "lake")
    scorer = Scorer(shop.run, lake)
    until, units = scorer.lake.until, len(scorer.lake.timeline("1"))
    build(shop.config.model_copy(update={"output": str(lake)}))
    scorer.refresh()
    assert scorer.lake.until > until
    assert len(scorer.lake.timeline("1")) > units


def test_rows_are_asked_for_from_before_the_end_of_every_log(shop):
    ends = [log["ts"].dt.epoch("ms").max() for log in shop.logs.values()]
    until = LakeView(shop.config.output, shop.config).until
    assert until == min(ends) - shop.config.units.max_pause


@pytest.mark.s3
def test_a_lake_on_s3_gives_the_same_scores_and_is_refreshed(shop, scorer, s3):
    fsspec.filesystem("s3").put(shop.morning_lake, f"{s3}/lake", recursive=True)
    remote = Scorer(shop.run, f"{s3}/lake")
    request = shop.request(shop.afternoon()[-1], scorer.lake.until)
    np.testing.assert_array_equal(remote.score(request).click, scorer.score(request).click)
    assert len(remote.lake.timeline(1)) == len(scorer.lake.timeline(1)) > 0
    build(shop.config.model_copy(update={"output": f"{s3}/lake"}))
    remote.refresh()
    assert len(remote.lake.timeline(1)) > len(scorer.lake.timeline(1))


def test_the_timelines_used_last_stay_in_memory(shop, monkeypatch):
    lake = LakeView(shop.morning_lake, shop.config)
    monkeypatch.setattr(
        "ctxunits.pipelines.online.lake_view.CACHE_BYTES", 25_000
    )  # room for two empty ones
    first, second = lake.timeline("a"), lake.timeline("b")
    assert lake.timeline("a") is first
    lake.timeline("c")
    assert lake.timeline("a") is first
    assert lake.timeline("b") is not second


CLICK = {"req": "r", "uid": 1, "sku": 1, "ts": "2026-03-03T17:00:00Z"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"candidate": []}, r"request\.candidate: unknown key"),
        ({"fields": [1]}, r"request\.fields: it must be an object"),
        ({"fields": {"uid": 1}}, "no time"),
        ({"fields": {"ts": "3/4/2026"}}, "day or the month first"),
        ({"fields": {"ts": object()}}, r"request\.fields: .*no value that a log could hold"),
        ({"fields": {"query": nested(200)}}, r"request\.fields: .*limits\.nesting"),
        ({"candidates": []}, "there are none"),
        ({"candidates": None}, "no item"),
        ({"candidates": "abc"}, "must be a list of rows"),
        ({"candidates": [1, 2]}, "each row must be an object"),
        ({"candidates": [{"sku": 1}, {"price": 2}]}, "1 of 2 rows .* no item"),
        ({"candidates": [{"sku": 1, "price": "cheap"}]}, "price.*cheap"),
        ({"candidates": [{"sku": 1, "look": [1, 2]}]}, "look"),
        ({"candidates": [{"sku": "x" * 70_000}]}, r"limits\.text_length"),
        ({"candidates": [{"sku": 1}] * 10_001}, "10,001 rows are over the limit of 10,000"),
        ({"candidates": [{"sku": 1, "uid": 1}, {"sku": 2, "uid": 2}]}, "differ in user_id"),
        ({"source": "clicks"}, "clicks is no source of candidates or exposures; choose from"),
        ({"history": [CLICK]}, r"request\.history: it must be an object"),
        ({"history": {"users": []}}, r"request\.history\.users: users is no source of"),
        ({"history": {"clicks": [CLICK | {"uid": 2}]}}, "a row is of the user 2, not 1"),
        ({"history": {"clicks": [CLICK | {"ts": None}]}}, r"history\.clicks: .* no time"),
        ({"history": {"clicks": [CLICK] * (MAX_ROWS + 1)}}, "over the limit of 100,000"),
    ],
)
def test_a_malformed_request_is_refused_by_name(scorer, small_request, changes, message):
    with pytest.raises(InputError, match=message):
        scorer.score(small_request | changes)


def test_another_users_timeline_is_refused(scorer, small_request):
    with pytest.raises(InputError, match="its user is 1, and the timeline's 2"):
        scorer.score(small_request, scorer.lake.timeline("2"))
    with pytest.raises(InputError, match="a unit is of the user 2, not 1"):
        Timeline(scorer.model.config, 1, scorer.lake.timeline(2).units)


def test_a_model_of_item_statistics_is_not_served_without_them(shop, tmp_path):
    with pytest.raises(ConfigError, match="needs the lake"):
        Scorer(shop.run)
    with pytest.raises(InputError, match="no day is built"):
        Scorer(shop.run, tmp_path)


def test_a_lake_of_other_rules_is_refused(shop):
    with pytest.raises(InputError, match="its timezone is not what the model was trained with"):
        LakeView(shop.morning_lake, shop.config.model_copy(update={"timezone": "Asia/Tokyo"}))
