"""Clicks are drawn by chance and change the tables. No feature, nor its absence, may tell them."""

import os
from random import Random

import polars as pl
import pytest
from deltalake import write_deltalake

from ctxunits.schemas.errors import ConfigError
from tests.jobs.shop import Shop, at, march

pytestmark = pytest.mark.slow

DAYS, IDS = (1, 2, 3), 300
TABLES = {"items": ("item_id", "sku"), "users": ("user_id", "uid")}
FEATURES = {"items": ("item_clicks", "brand"), "users": ("user_clicks", "born")}


class Market(Shop):
    """Each id is in one request a day, and each click counts in its item's and its user's row."""

    def __init__(self, folder, sort, static):
        super().__init__(folder)
        self.sort, self.random = sort, Random(0)
        self.versions = {
            role: [(n, at(-9), 0, n % 7) for n in range(IDS)] for role in ("items", "users")
        }
        self.settings["features"] = {
            role[:-1]: dict.fromkeys(names, "numeric") for role, names in FEATURES.items()
        }
        self.settings["quality"] = {"baseline_days": 1}
        for role, (key, column) in TABLES.items():
            name = "{day}.parquet" if "daily" in sort else "delta" if sort == "delta" else "all.pq"
            time = {} if sort in ("no time", "daily") else {"time": "updated"}
            self.settings["sources"][role] = {
                "role": role,
                "path": f"{role}/{name}",
                "columns": {key: column, **time},
                "static": {"absent": None, "none": [], "some": [FEATURES[role][1]]}[static],
            }
            (self.folder / role).mkdir()

    def trade(self, day):
        skus = self.random.sample(range(IDS), IDS)
        shown = [
            {"req": f"{day}-{uid}", "uid": uid, "sku": sku, "ts": at(day, 10), "pos": 1}
            for uid, sku in enumerate(skus)
        ]
        clicks = [row | {"ts": at(day, 10, 1)} for row in shown if self.random.random() < 0.5]
        self.write("shown", day, shown)
        self.write("clicks", day, clicks)
        for role, (_, column) in TABLES.items():
            counts = {id_: count for id_, _, count, _ in self.versions[role]}
            for id_ in (click[column] for click in clicks):
                self.versions[role].append((id_, at(day, 10, 2), counts[id_] + 1, id_ % 7))
            self.export(role, day)

    def export(self, role, day):
        column, folder = TABLES[role][1], self.folder / role
        rows = pl.DataFrame(self.versions[role], [column, "updated", *FEATURES[role]], orient="row")
        if self.sort != "history":
            rows = rows.unique(column, keep="last")
        if self.sort == "delta":
            write_deltalake(folder / "delta", rows.to_arrow(), mode="overwrite")
            written = max(folder.glob("delta/_delta_log/*.json"))
        else:
            written = folder / (f"{march(day)}.parquet" if "daily" in self.sort else "all.pq")
            rows.write_parquet(written)
        os.utime(written, (at(day + 1).timestamp(),) * 2)

    def shown(self):
        units = self.units().select("day", "items", pl.selectors.starts_with("feature_"))
        return units.explode("items").unnest("items")


def run(market, nightly):
    for day in DAYS:
        market.trade(day)
        if nightly or day == DAYS[-1]:
            market.build(as_of=at(day + 1, 0, 1))


@pytest.mark.parametrize("static", ["absent", "none", "some"])
@pytest.mark.parametrize(
    ("sort", "nightly", "days_with_values"),
    [
        ("no time", False, 0),
        ("no time", True, 2),
        ("overwritten", False, 0),
        ("overwritten", True, 2),
        ("delta", True, 2),
        ("daily", False, 2),
        ("daily with times", False, 2),
        ("history", False, 3),
    ],
)
def test_no_feature_and_no_absence_predicts_chance(
    tmp_path, sort, nightly, days_with_values, static
):
    market = Market(tmp_path, sort, static)
    if static == "absent" and sort in ("no time", "overwritten", "delta"):
        with pytest.raises(ConfigError, match=r"(?s)items.static.*brand, item_clicks.*user_clicks"):
            run(market, nightly)
        assert not market.sets()
        return
    run(market, nightly)
    shown, clicked = market.shown(), pl.col("action_click").is_not_null()
    for changing, fixed in FEATURES.values():
        value = pl.col(f"feature_{changing}")
        for sign in (value.fill_null(0), value.is_null()):
            gap = sign.filter(clicked).mean() - sign.filter(~clicked).mean()
            # A leak makes a gap of 1, and chance one with a standard error of at most 0.08.
            assert shown.group_by("day").agg(gap=gap.abs())["gap"].max() < 0.3
        assert shown[f"feature_{changing}"].count() == days_with_values * IDS
        days_with_fixed = len(DAYS) if static == "some" else days_with_values
        assert shown[f"feature_{fixed}"].count() == days_with_fixed * IDS
        if days_with_values:
            assert shown.filter(day=march(3))[f"feature_{changing}"].max() == 2
