import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.check import check, describe
from ctxunits.jobs.config import parse_config

T = 1_772_359_200_000
COLUMNS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}
REQUESTS, SHOWN = 1000, 4


@pytest.fixture
def logs(tmp_path):
    draw, rows = np.random.default_rng(0), REQUESTS * SHOWN
    request = np.arange(rows) // SHOWN
    clicked = draw.random(rows) < 0.05
    shown = pl.DataFrame(
        {
            "req": request,
            "uid": request % 100,
            "sku": np.arange(rows) % 50,
            "ts": T + request * 60_000,
            "price": draw.random(rows),
            "token": np.arange(rows),
            "dwell": np.where(clicked, draw.random(rows) + 1, 0),
            "note": "\x1b[31mred",
        }
    )
    shown.write_parquet(tmp_path / "shown.parquet")
    clicks = shown.filter(clicked).select("req", "uid", "sku", ts=pl.col("ts") + 7000)
    clicks.write_parquet(tmp_path / "clicks.parquet")
    return tmp_path


def config_of(folder, features=None, **click_columns):
    clicks = {"role": "actions", "path": "clicks.parquet", "action": "click", "complete": True}
    sources = {
        "shown": {"role": "exposures", "path": "shown.parquet", "columns": COLUMNS},
        "clicks": {**clicks, "columns": COLUMNS | click_columns},
    }
    written = {"sources": sources, "features": {"item": features or {}}}
    return parse_config(written, folder / "pipeline.yaml")


def test_sound_logs_give_no_warning_and_nothing_is_written(logs):
    found = check(config_of(logs, {"price": "numeric", "token": "categorical"}))
    assert found.warnings == []
    assert found.join_rates == {"clicks": 1}
    assert found.delays["click"] == (7, 7, 7)
    assert [name for name, head in found.heads.items() if head.trainable] == ["click", "delay head"]
    assert sorted(path.name for path in logs.iterdir()) == ["clicks.parquet", "shown.parquet"]


def test_a_feature_that_knows_the_label_is_flagged_unless_it_is_an_outcome(logs):
    (warning,) = check(config_of(logs, {"price": "numeric", "dwell": "numeric"})).warnings
    assert warning.startswith("dwell alone predicts click")
    assert check(config_of(logs, {"dwell": {"kind": "numeric", "outcome": True}})).warnings == []


def test_a_feature_with_no_value_has_no_auc(logs):
    shown = pl.read_parquet(logs / "shown.parquet")
    shown.with_columns(blank=pl.lit(None, pl.Float64)).write_parquet(logs / "shown.parquet")
    found = check(config_of(logs, {"price": "numeric", "blank": "numeric"}))
    assert list(found.aucs) == [("price", "click")]


def test_late_requests_and_a_misspelt_domain_are_flagged(logs):
    written = config_of(logs).model_dump(mode="json")
    columns = {"request_id": "req", "time": "ts + 20"}
    written["sources"]["asked"] = {"role": "requests", "path": "shown.parquet", "columns": columns}
    written["targets"]["history_only"] = "fed"
    written["actions"]["time"] = {}
    text = describe(check(parse_config(written, logs / "pipeline.yaml")))
    assert "1,000 rows of asked are stamped after" in text
    assert "the domain fed, which no unit" in text


def test_a_word_for_no_user_is_flagged(logs):
    assert "a user such as NULL" in describe(check(config_of(logs, user_id="'NULL'")))


def test_ids_that_do_not_join_are_flagged(logs):
    found = check(config_of(logs, item_id="'sku-' || sku"))
    assert found.join_rates == {"clicks": 0}
    assert "only 0% of clicks found an exposure" in describe(found)
    assert "click, cannot be trained" in describe(found)


@pytest.mark.parametrize("columns", [{}, {"user_id": "NULLIF(uid, uid)"}])
def test_a_sample_holds_whole_users(logs, columns):
    found = check(config_of(logs, **columns), sample_rows=800)
    assert found.one_in == 5
    assert 0 < found.ledger["shown"]["read"] < REQUESTS * SHOWN / 3
    assert found.ledger["shown"]["read"] % (REQUESTS * SHOWN // 100) == 0
    assert found.join_rates == {"clicks": 1}


def test_only_the_newest_days_are_read(logs):
    shown = pl.read_parquet(logs / "shown.parquet")
    clicks = pl.read_parquet(logs / "clicks.parquet")
    for back in range(5):
        earlier = {"ts": pl.col("ts") - back * 86_400_000, "req": pl.col("req") + back * REQUESTS}
        day = np.datetime64("2026-03-01") - back
        shown.filter(pl.col("req") < 800).with_columns(**earlier).write_parquet(
            logs / f"{day}.parquet"
        )
    clicks = clicks.filter(pl.col("req") < 800)
    pl.concat([clicks, clicks.with_columns(**earlier)]).write_parquet(logs / "clicks.parquet")
    config = config_of(logs)
    daily = config.sources["shown"].model_copy(update={"path": (f"{logs}/{{day}}.parquet",)})
    found = check(config.model_copy(update={"sources": config.sources | {"shown": daily}}))
    assert found.sources["shown"].files == 3
    assert found.join_rates == {"clicks": 1}


def test_log_text_sends_no_control_code_to_the_terminal(logs):
    text = describe(check(config_of(logs, {"note": "categorical"})))
    assert "[31mred" in text
    assert "\x1b" not in text


def test_logs_that_give_no_rows_are_reported(logs):
    pl.read_parquet(logs / "shown.parquet").with_columns(sku=None).write_parquet(
        logs / "shown.parquet"
    )
    text = describe(check(config_of(logs)))
    assert "set aside as no item: 4,000" in text
    assert "shown gave no rows" in text


def warnings_with(folder, change, features=None):
    """The warnings on the sound logs, once `change` has edited their config."""
    written = config_of(folder).model_dump(mode="json")
    written["features"] = features or {}
    change(*written["sources"].values())
    return check(parse_config(written, folder / "pipeline.yaml")).warnings


def mapping(**columns):
    return lambda *sources: [source["columns"].update(columns) for source in sources]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (mapping(item_id="'all'"), "75% of the rows of shown are duplicates"),
        (mapping(time="ts - ts % 86400000"), "every time of shown is at midnight"),
        (mapping(user_id="NULLIF(uid, uid)"), "no list has a user"),
        (mapping(user_id="req"), "no user has an earlier unit"),
        (lambda _, clicks: mapping(user_id="'u' || uid")(clicks), "name another user"),
    ],
)
def test_a_wrong_column_is_flagged(logs, change, warning):
    assert any(warning in one for one in warnings_with(logs, change))


@pytest.mark.parametrize(("column", "owner"), [("req", "request"), ("uid", "user")])
def test_a_feature_that_is_an_id_is_flagged(logs, column, owner):
    def change(shown, _):
        shown["columns"] |= {"mark": f"'m' || {column}", "group": f"{column} % 25"}

    features = {"context": {"mark": "categorical", "group": "categorical"}}
    (warning,) = warnings_with(logs, change, features)
    assert warning.startswith(f"the feature mark is unique to a {owner}")


@pytest.mark.parametrize(
    ("columns", "blamed"),
    [
        ({"item_id": "'sku-' || sku"}, "item_id, which is such as sku-"),
        ({"request_id": "'r' || req"}, "request_id"),
        ({"request_id": "req + 1"}, "request_id"),
        ({"request_id": "NULLIF(req, req)", "user_id": "'u' || uid"}, "user_id"),
        ({"time": "ts - 7200000"}, "their time, which is usually 2.0 h before"),
        ({"time": "ts + 7200000"}, "their time, which is usually 2.0 h after"),
    ],
)
def test_the_key_that_spoils_a_join_is_named(logs, columns, blamed):
    (mistake,) = check(config_of(logs, **columns)).mistakes
    assert f"of clicks would join but for {blamed}" in mistake


def test_orders_that_follow_no_exposure_are_no_mistake(logs):
    def orders(sku):
        columns = {"user_id": "uid", "item_id": sku, "time": "ts"}
        return lambda _, clicks: clicks.update(unmatched_domain="orders", columns=columns)

    assert not any("would join" in one for one in warnings_with(logs, orders("(sku + 25) % 50")))
    assert any("but for item_id" in one for one in warnings_with(logs, orders("'x' || sku")))


def test_a_label_in_the_row_has_no_delay_to_print(logs):
    shown = {"role": "exposures", "path": "shown.parquet", "labels": {"click": "dwell"}}
    for columns, delays in (({}, {}), ({"label_time": "ts + 5000"}, {"click": (5, 5, 5)})):
        sources = {"shown": shown | {"columns": COLUMNS | columns}}
        assert check(parse_config({"sources": sources}, logs / "pipeline.yaml")).delays == delays


def test_orders_that_may_follow_no_exposure_have_a_join_rate(logs):
    written = config_of(logs, item_id="IF(req % 4 = 0, sku, sku + 50)").model_dump(mode="json")
    strict = check(parse_config(written, logs / "pipeline.yaml"))
    written["sources"]["clicks"]["unmatched_domain"] = "orders"
    loose = check(parse_config(written, logs / "pipeline.yaml"))
    assert 0 < loose.join_rates["clicks"] == strict.join_rates["clicks"] < 0.5
    assert not any("found an exposure" in warning for warning in loose.warnings)


@pytest.mark.parametrize(
    ("static", "sku", "said"),
    [
        (["total", "cents"], "sku", "total goes with click like a count of it"),
        ([], "sku", "for total, cents, since items is newer than those logs. List the features"),
        (["cents"], "sku + 50", "for total, cents, since the logs have no item_id that was read"),
    ],
)
def test_a_table_that_leaks_or_gives_nothing_is_flagged_once(logs, static, sku, said):
    counts = pl.read_parquet(logs / "clicks.parquet").group_by("sku").len()
    earlier, cents = pl.col("sku") * 7 % 5, pl.col("sku") * 37 % 50 * 100
    counts.select("sku", total=pl.col("len") + earlier, cents=cents).write_parquet(
        logs / "i.parquet"
    )
    written = config_of(logs).model_dump(mode="json")
    written["features"]["item"] = {"total": "numeric", "cents": "numeric"}
    table = {"role": "items", "path": "i.parquet", "columns": {"item_id": sku}, "static": static}
    written["sources"]["items"] = table
    (warning,) = check(parse_config(written, logs / "pipeline.yaml")).warnings
    assert said in warning
