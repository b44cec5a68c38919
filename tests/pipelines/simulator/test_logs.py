from dataclasses import replace
from datetime import date

import polars as pl
import pytest

from ctxunits.pipelines.simulator import Simulation, logs, read_truth, simulate
from ctxunits.schemas.errors import ConfigError

SMALL = Simulation(days=3, requests=1500, users=200)
ITEM = ["req", "sku"]


def read(folder, *names):
    return pl.concat(pl.read_parquet(folder / "logs" / name) for name in names)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return simulate(tmp_path_factory.mktemp("logs"), SMALL).config.parent


def test_the_seed_decides_the_logs(folder, tmp_path):
    simulate(tmp_path / "same", SMALL)
    simulate(tmp_path / "other", replace(SMALL, seed=1))
    assert read(tmp_path / "same", "clicks").equals(read(folder, "clicks"))
    assert not read(tmp_path / "other", "clicks").equals(read(folder, "clicks"))


def test_true_probabilities_are_calibrated(folder):
    truth = pl.read_parquet(folder / "truth")
    fifths = truth.group_by(fifth=pl.col("probability").rank() * 5 // (pl.len() + 1)).agg(
        error=(pl.col("clicked") - pl.col("probability")).mean()
    )
    assert len(fifths) == 5
    assert fifths["error"].abs().max() < 0.02


def test_truth_agrees_with_the_click_log(folder):
    shown = read(folder, "search", "feed").unique()
    clicks = read(folder, "clicks").unique().join(shown, on=ITEM, suffix="_shown")
    prompt = clicks.filter(pl.col("ts") - pl.col("ts_shown") <= pl.duration(minutes=30))
    truth = pl.read_parquet(folder / "truth")
    assert len(prompt) < len(clicks)
    assert len(truth) == len(shown)
    assert truth.filter("clicked").select(ITEM).sort(ITEM).equals(prompt.select(ITEM).sort(ITEM))


def test_rows_are_in_the_file_of_their_day(folder):
    rows = pl.read_parquet(folder / "logs" / "orders", include_file_paths="file")
    assert (rows["file"].str.slice(-18, 10) == rows["ts"].dt.date().cast(pl.String)).all()
    assert read_truth(folder, date(2026, 3, 2))["ts"][0].as_py().day == 2


def test_logs_have_duplicates_position_bias_and_skewed_activity(folder):
    shown = read(folder, "search", "feed")
    assert 0 < len(shown) - len(shown.unique()) < 0.02 * len(shown)
    truth = shown.join(pl.read_parquet(folder / "truth"), on=ITEM)
    rates = truth.group_by("pos").agg(pl.col("probability").mean())
    assert rates.sort("pos")["probability"].is_sorted(descending=True)
    activity = shown.drop_nulls("uid").group_by("uid").len()["len"]
    assert activity.max() > 5 * activity.median()


def test_large_pools_are_distinct_and_hold_what_was_shown(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "CANDIDATES_AT_ONCE", 10_000)
    simulate(tmp_path, Simulation(days=1, requests=101, pool=300, duplicates=0))
    candidates = read(tmp_path, "candidates")
    assert len(candidates) == candidates.n_unique(ITEM) == 101 * 300
    assert read(tmp_path, "search", "feed").join(candidates, on=ITEM, how="anti").is_empty()


def test_lost_exposures_change_nothing_else(folder, tmp_path):
    simulate(tmp_path, replace(SMALL, lost_exposures=0.25))
    kept, whole = (read(logs, "search", "feed").unique() for logs in (tmp_path, folder))
    assert len(kept) / len(whole) == pytest.approx(0.75, abs=0.02)
    assert kept.join(whole, on=[*ITEM, "pos"], how="anti").is_empty()
    assert read(tmp_path, "clicks").equals(read(folder, "clicks"))


def test_existing_logs_are_not_overwritten(folder):
    with pytest.raises(ConfigError, match="already exists"):
        simulate(folder, SMALL)


@pytest.mark.parametrize(
    "wrong", [{"days": 0}, {"pool": 5}, {"lost_exposures": 30}, {"world": "bar"}]
)
def test_wrong_settings_are_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong))):
        Simulation(**wrong)


def test_a_cafe_is_chosen_beside_the_others_of_its_list(tmp_path):
    simulate(tmp_path, replace(SMALL, world="cafes"))
    shown = (
        read(tmp_path, "search", "feed").unique().join(pl.read_parquet(tmp_path / "truth"), ITEM)
    )
    lists = shown.group_by("req").agg(pl.col("clicked").sum(), pl.col("price").log().mean())
    assert lists["clicked"].max() == 1
    cheap, dear = lists.sort("price").iter_slices(len(lists) // 2)
    assert dear["price"].mean() - cheap["price"].mean() > 0.5
    assert cheap["clicked"].mean() == pytest.approx(dear["clicked"].mean(), abs=0.04)
    cheapest = shown.filter(pl.col("price") == pl.col("price").min().over("req"))
    assert cheapest["clicked"].mean() > 1.4 * shown["clicked"].mean()
    assert cheapest["clicked"].mean() == pytest.approx(cheapest["probability"].mean(), abs=0.02)


@pytest.mark.parametrize(("items", "pool"), [(10, 10), (31, 30), (600, 300), (600, 10)])
def test_a_district_holds_distinct_cafes_at_any_size(tmp_path, items, pool):
    simulate(tmp_path, Simulation(1, requests=50, items=items, pool=pool, world="cafes"))
    assert read(tmp_path, "candidates").n_unique(ITEM) == 50 * pool
