import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.serving.encoder import Encoder
from ctxunits.jobs.serving.lake import LakeView
from ctxunits.jobs.serving.timeline import Timeline
from ctxunits.pipelines.stages.timelines import example_rules
from ctxunits.schemas.errors import InputError
from tests.jobs.shop import Shop, at
from tests.reference.awkward import DAY, DAYS, MINUTE, USERS, awkward_case
from tests.reference.rows import EPOCH, MILLISECOND, midnight

LOGS = ("shown", "scored", "clicks", "buys", "orders")


def assert_same_history(first, second):
    one, other = first.before(2**62), second.before(2**62)
    for part in ("units", "items"):
        frames = (pl.DataFrame(getattr(timelines, part)) for timelines in (one, other))
        assert_frame_equal(*(frame.drop("closed", "delay", strict=False) for frame in frames))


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
    assert sum(len(later.timeline(u)) - len(earlier.timeline(u)) for u in USERS) > 0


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


def test_a_timeline_can_be_kept_elsewhere_as_its_table(scorer):
    timeline = scorer.lake.timeline("1")
    assert len(timeline) > 0
    assert_same_history(Timeline(scorer.model.config, "1", timeline.units), timeline)
