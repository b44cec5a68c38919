"""A table's vector is held once however many rows have it, and reaches every one of them."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.check.findings import check
from ctxunits.jobs.engines import EmbeddedEngine, base
from ctxunits.jobs.steps import pack, sizing
from ctxunits.pipelines.lake import units_table
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from ctxunits.pipelines.shards import writer
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.stages.nesting import memory_schema
from tests.jobs.shop import Shop, at, march

WIDTH, USERS, SHOWN = 512, 40, 10
COPIED = 4 * WIDTH * USERS * SHOWN
"""The bytes of one day's item vectors, if each row had its own."""


def vector(number):
    return [number + place / 4 for place in range(WIDTH)]


class VectorShop(Shop):
    """Item 8 has a null among its numbers, item 9 is in no table, and user 0 has no vector."""

    def __init__(self, folder):
        wide = {"kind": "vector", "width": WIDTH}
        super().__init__(folder, features={"item": {"look": wide}, "user": {"taste": dict(wide)}})
        self.looks = {n: vector(n) for n in range(8)} | {8: [None, *vector(8)[1:]]}
        self.tastes = {n: vector(-n) for n in range(1, USERS)}
        self.table("items", "item_id", "look", self.looks.items())
        self.table("users", "user_id", "taste", self.tastes.items())

    def table(self, role, key, feature, rows):
        frame = pl.DataFrame(list(rows), {"id": int, feature: pl.List(pl.Float32)}, orient="row")
        frame.write_parquet(self.folder / f"{role}.parquet")
        keys = {"path": f"{role}.parquet", "columns": {key: "id"}, "static": [feature]}
        self.settings["sources"][role] = {"role": role, **keys}

    def trade(self, *numbers):
        for day in numbers:
            ids = [{"req": f"{user}-{day}", "uid": user} for user in range(USERS)]
            rows = [{"sku": n, "pos": n + 1, "ts": at(day, 10)} for n in range(SHOWN)]
            self.write("shown", day, [of | row for of in ids for row in rows])
            self.write("clicks", day, [{**of, "sku": 1, "ts": at(day, 10, 1)} for of in ids])
        return self

    def records(self):
        return Records.load(Lake(self.config.output)).committed

    def assert_vectors_reach_the_model(self):
        expected = {hash_id(str(n)): vector(n) for n in range(8)}
        snapshot = Snapshot.open(self.config.output)
        for block in snapshot.blocks():
            batch = snapshot.gatherer(block).batch()
            items = batch.items.features
            looks = [expected.get(item, [np.nan] * WIDTH) for item in items["item_id"].tolist()]
            np.testing.assert_array_equal(items["look"], looks)
            first = batch.units.features["taste"][:, 0]
            assert np.isnan(first).sum() < (first < 0).sum() or len(first) < USERS


@pytest.fixture
def blocks(monkeypatch):
    """The rows and the bytes of the items of each block that is written."""
    seen, encode = [], writer.encode_block

    def noting(block, schema):
        seen.append((len(block.items), block.items.nbytes))
        return encode(block, schema)

    monkeypatch.setattr(writer, "encode_block", noting)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("memory", [0, 2**30])
def test_no_step_copies_a_vector_to_each_row(tmp_path, monkeypatch, blocks, memory):
    monkeypatch.setattr(units_table, "_VECTOR_BYTES", COPIED // 4)
    shop = VectorShop(tmp_path).trade(1, 2)
    shop.build(engine=EmbeddedEngine(memory=memory))

    record = shop.records()[march(2)]
    assert record.memory < COPIED / 8
    assert len(record.units) >= 4
    read = units_table.read_units(
        Lake(shop.config.output), record.units, memory_schema(shop.config)
    )
    assert read.nbytes < COPIED / 4
    assert all(size < rows * WIDTH for rows, size in blocks)
    shop.assert_vectors_reach_the_model()

    for unit in shop.units().to_dicts():
        assert unit["feature_taste"] == shop.tastes.get(int(unit["user_id"]))
        assert [item["feature_look"] for item in unit["items"]] == [*shop.looks.values(), None]
    assert record.metrics.total("missing", "look") == USERS

    shop.build(rebuild=True)
    assert shop.records()[march(2)].version == record.version


@pytest.mark.slow
def test_vectors_stay_shared_through_layers_and_their_folding(tmp_path, monkeypatch, blocks):
    monkeypatch.setattr(pack, "MOST_LAYERS", 2)
    monkeypatch.setattr(pack, "UNSETTLED_LAYERS", 1)
    shop = VectorShop(tmp_path)
    for day in range(1, 7):
        shop.trade(day).build([march(day)], as_of=at(day + 1))
    manifests = Path(shop.config.output).glob("shards/*/manifest.json")
    assert sum('"base"' in path.read_text() for path in manifests) > 1
    assert all(size < rows * WIDTH for rows, size in blocks)
    shop.assert_vectors_reach_the_model()


def test_a_rows_own_vector_wins_and_tied_versions_go_by_their_text(tmp_path):
    shop = VectorShop(tmp_path).trade(1)
    shop.table("items", "item_id", "look", [(0, vector(2)), (0, vector(10)), (1, vector(1))])
    shown = pl.read_csv(tmp_path / f"shown/{march(1)}.csv")
    own = pl.when(pl.col("sku") == 1).then(pl.lit(vector(7)))
    shown.with_columns(look=own).write_parquet(tmp_path / "shown.parquet")
    shop.settings["sources"]["shown"]["path"] = "shown.parquet"
    shop.build()
    for items in shop.units()["items"].to_list():
        assert [item["feature_look"] for item in items[:3]] == [vector(10), vector(7), None]
    assert not check(shop.config).empty_features


def test_buckets_are_sized_for_what_the_tables_add(tmp_path, monkeypatch):
    """A small table's vectors cost a bucket nothing more, while a large one's may all differ."""
    for module in (base, sizing):
        monkeypatch.setattr(module, "BUCKET_BYTES", COPIED // 2)
    buckets = []
    for items in (SHOWN, USERS * SHOWN):
        shop = VectorShop(tmp_path / str(items)).trade(1)
        shop.table("items", "item_id", "look", ((n, vector(n)) for n in range(items)))
        shop.build()
        buckets.append(len(shop.records()[march(1)].units))
    assert buckets == [1, 8]
