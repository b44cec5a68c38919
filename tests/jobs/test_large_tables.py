"""A Delta or Iceberg table is read only where it has changed."""

from collections import Counter
from datetime import date

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from ctxunits.jobs.status import status
from ctxunits.pipelines.planning.scan import Scan
from ctxunits.pipelines.stages.days import days_of
from tests.jobs.shop import Shop, days, march
from tests.pipelines.sources.iceberg_tables import create, mark_deleted

pytestmark = pytest.mark.slow


class Delta:
    keys = {"path": "table"}  # noqa: RUF012

    def __init__(self, folder, partitions=None):
        self.path, self.partitions = folder / "table", partitions

    def append(self, rows):
        write_deltalake(self.path, rows, mode="append", partition_by=self.partitions)

    def delete_jam(self, day):
        DeltaTable(self.path).delete(f"req = 'ann{day}' AND sku = 'jam'")

    def expire(self, day):
        DeltaTable(self.path).delete(f"dt <= '{march(day)}'")


class Iceberg:
    keys = {"path": "db/log", "format": "iceberg"}  # noqa: RUF012

    def __init__(self, folder):
        self.folder, self.table = folder, None

    def append(self, rows):
        if self.table:
            self.table.append(rows)
        else:
            self.table = create(self.folder, rows)

    def delete_jam(self, day):
        (task,) = self.table.scan(f"dt = '{march(day)}'").plan_files()
        mark_deleted(self.table, task.file, 1)

    def expire(self, day):
        self.table.delete(f"dt <= '{march(day)}'")


def rows_of(shop, day):
    rows = pl.read_csv(shop.trade(day).folder / f"shown/{march(day)}.csv", try_parse_dates=True)
    return rows.with_columns(dt=pl.lit(str(march(day)))).to_arrow()


@pytest.fixture
def rows_read(monkeypatch):
    """Counts the rows of exposures that are read, by day of March."""
    counts, accept = Counter(), Scan.accept

    def counting(scan, mapped):
        if scan.source == "shown":
            counts.update(day.day for day in days_of(mapped.rows["time"], "UTC"))
        return accept(scan, mapped)

    monkeypatch.setattr(Scan, "accept", counting)
    return counts


@pytest.mark.parametrize(
    "make",
    [Delta, lambda folder: Delta(folder, ["dt"]), Iceberg],
    ids=["Delta by statistics", "Delta by partitions", "Iceberg"],
)
def test_only_the_days_near_a_change_are_read_and_built(tmp_path, rows_read, make):
    shop, table = Shop(tmp_path), make(tmp_path)
    shop.settings["sources"]["shown"] |= table.keys
    for day in range(1, 8):
        table.append(rows_of(shop, day))
    shop.build()
    assert rows_read == dict.fromkeys(range(1, 8), 8)

    def build_again():
        rows_read.clear()
        return shop.sets(), shop.build()

    _, result = build_again()
    assert (rows_read, result.built) == ({}, {})

    table.append(rows_of(shop, 8))
    before, result = build_again()
    assert (rows_read, result.published) == ({8: 8, 7: 8}, [march(8)])
    assert before.items() <= shop.sets().items()

    table.delete_jam(5)
    before, result = build_again()
    assert rows_read == {4: 8, 5: 7, 6: 8, 7: 8}
    assert result.published == days(5, 8)
    assert all(shop.sets()[day] == before[day] for day in days(1, 4))
    examples = shop.examples()
    assert examples == shop.afresh()

    table.expire(1)
    build_again()
    assert max(rows_read, default=0) <= 3
    assert (status(shop.config)[0].state, shop.examples()) == ("frozen", examples)


def test_a_compaction_publishes_nothing_and_rows_with_no_time_are_counted(tmp_path):
    shop, table = Shop(tmp_path), Delta(tmp_path)
    shop.settings["sources"]["shown"] |= table.keys
    for day in (1, 2, 3):
        table.append(rows_of(shop, day))
    untimed = pl.DataFrame(rows_of(shop, 3)).head(1)
    table.append(untimed.with_columns(ts=pl.when(False).then("ts")).to_arrow())
    assert sum(shop.build().rejected.values()) == 1
    DeltaTable(table.path).optimize.compact()
    result = shop.build()
    assert (result.published, sum(result.rejected.values())) == ([], 1)

    table.append(untimed.with_columns(ts=pl.when(False).then("ts")).to_arrow())
    assert not shop.build().built


def test_an_iceberg_table_of_items_gives_its_features(tmp_path):
    shop = Shop(tmp_path, features={"item": {"brand": "categorical"}}).trade(1)
    create(tmp_path, [{"sku": "tea", "brand": "leaf"}])
    items = {"role": "items", "columns": {"item_id": "sku"}, "static": ["brand"]}
    shop.settings["sources"]["items"] = items | Iceberg.keys
    assert shop.build().published == [date(2026, 3, 1)]
    shown = shop.units().explode("items")["items"].struct.unnest()
    assert set(shown.select("item_id", "feature_brand").rows()) == {("tea", "leaf"), ("jam", None)}
    assert not shop.build().built


def test_spark_reads_an_iceberg_table_in_its_tasks(tmp_path, spark):
    shop, table = Shop(tmp_path), Iceberg(tmp_path)
    shop.settings["sources"]["shown"] |= table.keys
    for day in (1, 2):
        table.append(rows_of(shop, day))
    table.delete_jam(2)
    shop.build(engine="spark")
    assert sum(len(example["target"]) for example in shop.examples()) == 15
    assert shop.examples() == shop.afresh()
