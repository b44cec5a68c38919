"""`compact`, `forget` and `clean`."""

import os
import shutil
import time
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest

from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.config.base import DAY
from ctxunits.schemas.errors import InputError, QualityError
from tests.jobs.shop import Shop, at, days, derived_inputs, march, run


@pytest.fixture
def daily(tmp_path):
    """Four days, each built and published on its own."""
    shop = Shop(tmp_path)
    for day in (1, 2, 3, 4):
        shop.trade(day).build([march(day)])
    return shop


def stored_units(snapshot):
    return sum(len(snapshot.timelines(block).units) for block in snapshot.blocks())


def test_compact_merges_a_months_layers_into_one_set_with_the_same_examples(daily):
    examples, before = daily.examples(), Snapshot.open(daily.config.output)
    shutil.move(daily.folder / "shown", daily.folder / "expired")
    assert compact(daily.config, dry_run=True) == days(1, 4)
    assert len(set(daily.sets().values())) == 4
    assert compact(daily.config) == days(1, 4)
    after = Snapshot.open(daily.config.output)
    assert (stored_units(before), stored_units(after)) == (4 * 4, 4 * 4)
    assert len(set(daily.sets().values())) == 1
    assert (daily.examples(), derived_inputs(after)) == (examples, derived_inputs(before))
    assert compact(daily.config) == []
    shutil.move(daily.folder / "expired", daily.folder / "shown")
    assert daily.build().published == []


def test_compact_leaves_the_days_whose_examples_would_change(daily):
    daily.click_jam(3)
    daily.build([march(3)])
    examples = daily.examples()
    assert compact(daily.config) == days(1, 3)
    assert daily.examples() == examples


def test_compact_tells_of_a_faulty_shard_and_moves_nothing(daily, monkeypatch):
    sets = daily.sets()
    monkeypatch.setattr(
        "ctxunits.pipelines.packing.tasks.verify_shard", lambda *_: ["a byte is wrong"]
    )
    with pytest.raises(QualityError, match="could not be merged: a byte is wrong"):
        compact(daily.config)
    assert daily.sets() == sets


def test_forget_takes_a_user_out_of_the_statistics_of_sets_that_never_held_them(tmp_path):
    shop = Shop(tmp_path).trade(1)
    row = {"req": "e", "uid": "ed", "sku": "tea", "ts": at(1, 9), "pos": 1, "price": 3}
    shop.write("shown", 1, [row | {"shelf": "top"}], append=True)
    shop.build()
    shop.trade(2).build()
    own = Path(shop.config.output, "snapshots", "notes.txt")
    own.parent.mkdir()
    own.write_text("not the lake's")
    counted = derived_inputs(Snapshot.open(shop.config.output))
    assert forget(shop.config, ["ed"]).days == days(1, 2)
    erased = derived_inputs(Snapshot.open(shop.config.output))
    shop.trade(1).afresh()
    [never_there] = tmp_path.glob("afresh*/")
    assert erased == derived_inputs(Snapshot.open(never_there))
    assert not erased.items() <= counted.items()
    assert len(list(Path(shop.config.output).glob("shards/*"))) == 1
    assert own.exists()


@pytest.mark.slow
def test_a_reader_keeps_its_version_until_the_retention_after_it_was_replaced(daily):
    long_ago = time.time() - 90 * 86_400
    for path in daily.lake_files():
        os.utime(path, (long_ago, long_ago))
    reading = Snapshot.open(daily.config.output)
    daily.click_jam(1)
    daily.build()
    examples, units = daily.examples(), stored_units(reading)
    clean(daily.config)
    assert stored_units(reading) == units
    assert len(pl.read_delta(f"{daily.config.output}/units", version=4)) == 16

    before, listed = daily.lake_files(), clean(daily.config, 0, dry_run=True)
    assert daily.lake_files() == before
    assert clean(daily.config, 0) == listed
    assert {path.split("/")[0] for path in listed.paths} >= {"shards", "units"}
    assert len(list(Path(daily.config.output).glob("shards/*"))) == 1
    assert (daily.examples(), daily.build().built) == (examples, {})
    assert clean(daily.config, DAY).paths == []
    daily.trade(5).build()
    assert daily.examples() == daily.afresh()


@pytest.mark.slow
def test_forget_leaves_no_trace_and_no_rebuild_brings_the_user_back(tmp_path):
    secret = "secret-person"
    shop = Shop(tmp_path)
    shop.settings["sources"]["people"] = {
        "role": "users",
        "path": "people.csv",
        "columns": {"user_id": "uid"},
        "static": ["tier"],
    }
    shop.settings["features"]["user"] = {"tier": "categorical"}
    (tmp_path / "people.csv").write_text(f"uid,tier\n{secret},gold\nann,tin\n")
    row = {"req": "s", "uid": secret, "sku": "secret-tea", "pos": 1, "price": 1, "shelf": "x"}
    for day in (1, 2):
        shown = {"req": "s", "uid": secret, "sku": "secret-tea", "ts": at(day, 9)} | row
        shop.trade(day).write("shown", day, [shown, shown], append=True)
        shop.build(buckets=2)
    shop.write("shown", 3, [shown | {"ts": at(3)}])
    shop.click_jam(1)
    shop.build()
    others = [example for example in shop.examples() if example["user_id"] != secret]
    reading = Snapshot.open(shop.config.output)

    def traces():
        def text(path):
            is_table = path.suffix == ".parquet"
            return str(pq.read_table(path).to_pylist()).encode() if is_table else path.read_bytes()

        lake = Path(shop.config.output)
        found = {
            path.relative_to(lake).parts[0] for path in shop.lake_files() if b"secret" in text(path)
        }
        snapshot = Snapshot.open(lake)
        blocks = map(snapshot.timelines, snapshot.blocks())
        return found | {"shards" for block in blocks if "secret" in f"{block.units}{block.items}"}

    assert traces() == {"units", "records", "rejected", "snapshots", "reports", "shards"}
    done = run("forget", shop.file, "--user", secret)
    assert done.stdout == "erased 3 units; days rewritten: 2026-03-01 to 2026-03-03\n"
    assert (traces(), shop.examples()) == (set(), others)
    assert len(list(Path(shop.config.output).glob("shards/*"))) == 1
    with pytest.raises(InputError, match="gone, as after `forget`"):
        stored_units(reading)
    assert shop.build().built == {}
    assert [day.state for day in status(shop.config)] == ["published", "published", "missing"]

    os.utime(tmp_path / "people.csv")
    shop.build(rebuild=True)
    assert (traces(), shop.examples()) == (set(), others)
    assert forget(shop.config, ["nobody"]).days == []


@pytest.mark.slow
def test_forget_takes_one_id_or_a_file_and_says_which_it_did_not_find(tmp_path):
    shop = Shop(tmp_path).trade(1)
    row = {"req": "x", "uid": "a", "sku": "tea", "ts": at(1), "pos": 1, "price": 1, "shelf": "x"}
    shop.write("shown", 1, [row], append=True)
    shop.build()
    assert forget(shop.config, "ann").units == 1
    (tmp_path / "ids.txt").write_bytes("\ufeffbo\r\n\r\n nobody \r\ncy".encode())
    done = run("forget", shop.file, "--users-file", tmp_path / "ids.txt")
    assert (
        done.stdout == "erased 2 units; days rewritten: 2026-03-01\nnot found in the lake: nobody\n"
    )
    assert {example["user_id"] for example in shop.examples()} == {"a", "di"}


def test_a_forgotten_users_rows_stay_out_though_they_name_no_user_or_cannot_be_read(tmp_path):
    shop, columns = Shop(tmp_path), {"request_id": "req", "item_id": "sku", "time": "ts"}
    asked = {"request_id": "req", "user_id": "uid", "time": "ts"}
    shop.settings["features"] = {}
    shop.settings["sources"] = {
        "asked": {"role": "requests", "path": "asked/{day}.csv", "columns": asked},
        "shown": {"role": "exposures", "path": "shown/{day}.csv", "columns": columns},
        "clicks": shop.settings["sources"]["clicks"] | {"columns": columns},
    }

    def trade(day):
        ids = [{"req": f"{day}-{n}", "ts": at(day, 9)} for n in range(2)]
        path = shop.write("asked", day, [ids[0] | {"uid": "secret"}, ids[1] | {"uid": "bo"}])
        path.write_text(path.read_text() + "too,many,secret,fields\n")
        shown = [ids[0] | {"sku": "secret-tea"}, ids[1] | {"sku": "jam"}]
        shop.write("shown", day, shown)
        shop.write("clicks", day, [*shown, ids[0] | {"sku": "secret-orphan"}])
        shop.build()

    def traces():
        tables = (path for path in shop.lake_files() if path.suffix == ".parquet")
        return sum(str(pq.read_table(path).to_pylist()).count("secret") for path in tables)

    trade(1)
    assert traces() >= 4
    forget(shop.config, "secret")
    assert traces() == 0
    trade(2)
    assert (traces(), [example["user_id"] for example in shop.examples()]) == (0, ["bo", "bo"])
