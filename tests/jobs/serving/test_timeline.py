import random
from itertools import permutations

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config, parse_config
from ctxunits.pipelines.online.encoder import Encoder
from ctxunits.pipelines.online.lake_view import LakeView
from ctxunits.pipelines.online.user_timeline import Timeline
from ctxunits.pipelines.stages.interleaving import example_rules
from ctxunits.schemas.errors import InputError
from tests.jobs.serving.stored import assert_store_catches_up
from tests.jobs.shop import Shop, at
from tests.reference.awkward import DAY, DAYS, MINUTE, USERS, awkward_case
from tests.reference.rows import EPOCH, MILLISECOND, midnight

LOGS = ("shown", "scored", "clicks", "buys", "orders")


def assert_same_history(first, second):
    one, other = first.before(2**62), second.before(2**62)
    for part in ("units", "items"):
        frames = (pl.DataFrame(getattr(timelines, part)) for timelines in (one, other))
        assert_frame_equal(*(frame.drop("closed", "delay", strict=False) for frame in frames))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 3, 8, 15])
def test_an_earlier_timeline_and_newer_rows_give_the_later_one(seed, tmp_path):
    case = awkward_case(seed, visits=40)
    case.config["actions"]["buy"]["after"] = "click" if seed % 2 else None
    case.config["sources"]["buys"]["unmatched_domain"] = None if seed % 3 else "bought"
    for name in LOGS:
        sound = (row for row in case.records[name] if row["ts"] and row["sku"])
        case.records[name] = [row for row in sound if str(row["uid"]).strip() in USERS]
    # A user's own rows cannot show that one of their actions went to another user's request.
    for row in (row for name in LOGS for row in case.records[name]):
        if str(row.get("req")).strip() not in ("None", "", "n/a"):
            row["req"] = f"{str(row['uid']).strip()}/{row['req'].strip()}"
    config = load_config(case.write(tmp_path, order=0))

    def lake_as_of(name, time):
        output = str(tmp_path / name)
        as_of = EPOCH + time * MILLISECOND
        build(config.model_copy(update={"output": output}), as_of=as_of, override="awkward logs")
        return LakeView(output, config)

    earlier = lake_as_of("earlier", midnight(DAYS[2], config.timezone) + 20 * MINUTE)
    later = lake_as_of("later", midnight(DAYS[-1], config.timezone) + 30 * DAY)
    schema = config.features.to_schema(config.action_names)
    encoder = Encoder(config, schema, example_rules(config), later)
    for user in USERS:
        own = {n: [r for r in case.records[n] if str(r["uid"]).strip() == user] for n in LOGS}
        newer = {name: [r for r in rows if r["ts"] >= earlier.until] for name, rows in own.items()}
        assert_same_history(encoder.extend(earlier.timeline(user), newer), later.timeline(user))
        assert_same_history(encoder.extend(Timeline(config, user), own), later.timeline(user))
        rows = [(name, row) for name, rows in newer.items() for row in rows] * 2
        random.Random(seed).shuffle(rows)
        timeline = earlier.timeline(user)
        for part in (rows[start::4] for start in range(4)):
            by_source = {name: [row for own, row in part if own == name] for name in LOGS}
            timeline = encoder.extend(timeline, by_source)
        assert_same_history(timeline, later.timeline(user))
    assert sum(len(later.timeline(u)) - len(earlier.timeline(u)) for u in USERS) > 0

    newer = {name: [r for r in case.records[name] if r["ts"] >= earlier.until] for name in LOGS}
    newer |= {
        name: [r for r in case.records[name] if r.get("ts", 1) and r.get("sku", 1)]
        for name in ("items", "users")
    }
    assert_store_catches_up(
        tmp_path / "store", config, earlier, later, newer, requests_of(newer, "uid")
    )


def requests_of(rows, *ids):
    """A request just after each of some rows, by whoever it names."""
    chosen = rows["shown"][:: len(rows["shown"]) // 12] + rows["buys"][-4:]
    fields = ({key: row[key] for key in ids} | {"ts": row["ts"] + 61_000} for row in chosen)
    return [{"fields": own, "candidates": [{"sku": "tea"}, {"sku": 7}]} for own in fields]


def test_exposures_sent_again_without_their_clicks_keep_them(shop, scorer):
    timeline = scorer.lake.timeline("1")
    again = {
        name: shop.logs[name].filter(uid=1).filter(pl.col("ts").dt.day() == 1)
        for name in ("search", "feed")
    }
    assert timeline.before(2**62).items["action.click"].drop_null()
    assert_same_history(scorer.extend(timeline, again), timeline)


def test_a_click_after_a_login_and_a_second_showing_reaches_the_history(tmp_path):
    shop = Shop(tmp_path)
    config, ids = shop.config, {"req": "r", "uid": "device", "sku": "tea", "pos": 1}
    encoder = Encoder(config, config.features.to_schema(["click"]), example_rules(config), None)
    timeline = Timeline(config, "device")
    for minute in (0, 40):
        timeline = encoder.extend(timeline, {"shown": [ids | {"ts": str(at(1, 10, minute))}]})
    click = ids | {"uid": "customer", "ts": str(at(1, 10, 41))}
    clicked = encoder.extend(timeline, {"clicks": [click]}).before(2**62).items["action.click"]
    assert clicked.to_pylist() == [at(1, 10, 42).timestamp() * 1000]
    with pytest.raises(InputError, match="a row is of the user customer"):
        encoder.extend(timeline, {"clicks": [click | {"req": "other"}]})


def funnel(unmatched=None):
    ids = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}
    acted = {"role": "actions", "path": "log", "columns": ids, "unmatched_domain": unmatched}
    sources = {"shown": {"role": "exposures", "path": "log", "columns": ids}}
    sources |= {name: acted | {"action": name} for name in ("click", "buy")}
    actions = {"click": {"window": "10m"}, "buy": {"window": "1h", "after": "click"}}
    config = parse_config({"sources": sources, "actions": actions}, "pipeline.yaml")
    encoder = Encoder(config, config.features.to_schema([*actions]), example_rules(config), None)
    return config, encoder


def kept_elsewhere(config, timeline):
    pq.write_table(timeline.units, file := pa.BufferOutputStream())
    return Timeline(config, timeline.user_id, pq.read_table(pa.BufferReader(file.getvalue())))


@pytest.mark.slow
@pytest.mark.parametrize("unmatched", [None, "clicked"])
@pytest.mark.parametrize("keep", [lambda _, timeline: timeline, kept_elsewhere])
def test_a_list_its_click_and_the_order_after_it_may_come_in_any_order(keep, unmatched):
    config, encoder = funnel(unmatched)
    row, times = {"req": "r", "uid": "ann", "sku": "tea"}, {"shown": 0, "click": 5, "buy": 50}
    for names in permutations(times):
        timeline = Timeline(config, "ann")
        for name in (*names, names[0]):
            rows = {name: [row | {"ts": str(at(1, 10, times[name]))}]}
            timeline = keep(config, encoder.extend(timeline, rows))
        items = timeline.before(2**62).items
        for name in config.actions:
            assert items[f"action.{name}"].to_pylist() == [at(1, 10, times[name]).timestamp() * 1e3]


@pytest.mark.parametrize("keep", [lambda _, timeline: timeline, kept_elsewhere])
def test_a_late_list_takes_a_click_from_an_earlier_one(keep):
    config, encoder = funnel()
    row = {"uid": "ann", "sku": "tea"}
    first = encoder.extend(Timeline(config, "ann"), {"shown": [row | {"ts": str(at(1, 10))}]})
    timeline = Timeline(config, "ann", first.units.replace_schema_metadata())
    for name, minute in (("click", 5), ("shown", 2)):
        rows = {name: [row | {"ts": str(at(1, 10, minute))}]}
        timeline = keep(config, encoder.extend(timeline, rows))
    assert timeline.before(2**62).items["action.click"].is_valid().to_pylist() == [False, True]


def test_a_unit_of_format_1_is_continued_without_the_times_that_it_lacks():
    config, encoder = funnel()
    rows = {
        m: [{"req": "r", "uid": "ann", "sku": "tea", "ts": str(at(1, 10, m))}] for m in (0, 5, 50)
    }
    (unit,) = encoder.extend(
        Timeline(config, "ann"), {"shown": rows[0], "click": rows[5]}
    ).units.to_pylist()
    del unit["candidates"], unit["items"][0]["made_click"], unit["items"][0]["shown_again"]
    timeline = encoder.extend(
        Timeline(config, "ann", pa.Table.from_pylist([unit])), {"buy": rows[50]}
    )
    assert timeline.before(2**62).items["action.buy"].to_pylist() == [
        at(1, 10, 50).timestamp() * 1e3
    ]


def test_rows_past_those_that_a_timeline_keeps_stay_in_its_units(tmp_path, monkeypatch):
    monkeypatch.setattr("ctxunits.pipelines.online.user_timeline.KEPT_ROWS", 2)
    config = Shop(tmp_path).config
    encoder = Encoder(config, config.features.to_schema(["click"]), example_rules(config), None)
    ids = {"req": "r", "uid": "ann"}
    shown = [ids | {"sku": n % 4, "pos": 4 - n % 4, "ts": str(at(1, 10, n))} for n in range(6)]
    rows = [("clicks", shown[0]), *(("shown", row) for row in shown), ("clicks", shown[1])]
    empty = timeline = Timeline(config, "ann")
    for name, row in rows:
        timeline = encoder.extend(timeline, {name: [row]})
    at_once = encoder.extend(empty, {"shown": shown, "clicks": shown[:2]})
    assert timeline.units["items"].to_pylist() == at_once.units["items"].to_pylist()


def test_a_timeline_can_be_kept_elsewhere_as_its_table(scorer):
    timeline = scorer.lake.timeline("1")
    assert len(timeline) > 0
    assert_same_history(Timeline(scorer.model.config, "1", timeline.units), timeline)
