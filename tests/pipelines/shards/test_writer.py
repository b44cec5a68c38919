import io
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset

from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.reader import may_hold_request, read_block
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.shards.timelines import Timelines
from ctxunits.pipelines.shards.verify import verify_shard
from tests.pipelines.shards.made import RULES, SCHEMA, make_units, publish, to_timelines, unpack


def stored_examples(lake):
    snapshot = Snapshot.open(lake)
    return [e for block in snapshot.blocks() for e in unpack(snapshot.gatherer(block).batch())]


def blocks_of(lake, manifest):
    store = ShardStore(lake)
    return [read_block(store, shard, block) for shard in manifest.shards for block in shard.blocks]


@pytest.mark.parametrize("block_bytes", [1, 20_000, 10**9])
@pytest.mark.parametrize("caps", [{}, {"search": 1, "home feed": 2}])
def test_shards_hold_the_same_examples_however_they_are_cut(tmp_path, block_bytes, caps):
    rules = replace(RULES, domain_caps=caps)
    timelines = to_timelines(make_units(1, users=3))
    manifest = publish(
        tmp_path, timelines, rules=rules, block_bytes=block_bytes, shard_bytes=50_000
    )
    assert stored_examples(tmp_path) == unpack(Gatherer(timelines, SCHEMA, rules).batch())
    for shard in manifest.shards:
        assert verify_shard(ShardStore(tmp_path), SCHEMA, rules, shard) == []


def test_a_block_that_was_read_can_be_written_again(tmp_path):
    [block] = blocks_of(tmp_path / "a", publish(tmp_path / "a", to_timelines(make_units(2))))
    publish(tmp_path / "b", block, block_bytes=20_000)
    assert stored_examples(tmp_path / "b") == stored_examples(tmp_path / "a")


def test_chunked_tables_with_dictionaries_give_the_same_examples(tmp_path):
    def as_polars_gives(table):
        frame = pl.from_arrow(table).with_columns(pl.col(pl.String).cast(pl.Categorical))
        return pa.concat_tables([part.to_arrow() for part in frame.iter_slices(50)])

    plain = to_timelines(make_units(2))
    coded = Timelines(as_polars_gives(plain.units), as_polars_gives(plain.items))
    publish(tmp_path, coded, block_bytes=40_000)
    assert stored_examples(tmp_path) == unpack(Gatherer(plain, SCHEMA, RULES).batch())


def test_only_the_units_that_a_target_needs_are_stored(tmp_path):
    units = [u for u in make_units(3, units_each=60) if u["user_id"] == "u0" and u["day"]]
    units = [unit | {"day": None} for unit in units[:-1]] + units[-1:]
    [block] = blocks_of(tmp_path, publish(tmp_path, to_timelines(units)))
    assert len(units) > 20
    assert len(block.units) == RULES.max_units + 1
    history_rows = sum(block.units["rows"].to_pylist()[:-1])
    assert not any(block.items["candidate"].to_pylist()[:history_rows])


def test_a_heavy_user_is_cut_into_blocks_of_bounded_size(tmp_path):
    units = [unit for unit in make_units(0, users=1, units_each=600, days=100) if unit["user_id"]]
    blocks = blocks_of(tmp_path, publish(tmp_path, to_timelines(units), block_bytes=100_000))
    assert len(blocks) > 5
    assert max(len(block.units) for block in blocks) < 1.5 * len(units) / len(blocks)


def test_timelines_with_no_target_write_nothing(tmp_path):
    timelines = to_timelines([unit | {"day": None} for unit in make_units(0)])
    assert publish(tmp_path, timelines).shards == ()
    assert publish(tmp_path, Timelines(timelines.units[:0], timelines.items[:0])).shards == ()


def test_timelines_that_break_the_contract_are_refused(tmp_path):
    units = make_units(0)
    with pytest.raises(ValueError, match="in order of `known`"):
        publish(tmp_path, to_timelines(units[::-1]))
    timelines = to_timelines(units)
    with pytest.raises(ValueError, match="add up"):
        publish(tmp_path, Timelines(timelines.units, timelines.items[1:]))
    units[0]["items"][0] |= {"feature.tags": [1, 2], "weights.tags": [1.0]}
    with pytest.raises(ValueError, match="one weight for each id"):
        publish(tmp_path, to_timelines(units))


def test_the_index_and_manifest_count_what_the_gather_makes(tmp_path):
    publish(tmp_path, to_timelines(make_units(4)))
    snapshot = Snapshot.open(tmp_path)
    [block] = snapshot.blocks()
    index, batch = snapshot.index(block), snapshot.gatherer(block).batch()
    assert np.array_equal(index.tokens(3, RULES.max_units), np.diff(batch.instance_offsets))
    shorter = Gatherer(snapshot.timelines(block), SCHEMA, replace(RULES, max_units=2)).batch()
    assert np.all(index.tokens(3, 2) >= np.diff(shorter.instance_offsets))

    labels = Snapshot.open(tmp_path, "2026-03-02").gatherer(block.of_days(["2026-03-02"]))
    day = labels.batch()
    assert vars(snapshot.days["2026-03-02"]) == {
        "requests": len(set(day.request_keys)),
        "examples": len(day),
        "candidates": len(day.labels.exposed),
        "shown": day.labels.exposed.sum(),
        "unmasked": day.labels.actions_known[:, 0].sum(),
        "others": dict(zip(SCHEMA.actions[1:], day.labels.actions_known.sum(0)[1:], strict=True)),
    }


def test_verifying_finds_damage_and_wrong_counts(tmp_path):
    [shard] = publish(tmp_path, to_timelines(make_units(0))).shards
    store = ShardStore(tmp_path)
    [fault] = verify_shard(store, SCHEMA, RULES, replace(shard, days={}))
    assert "manifest counts" in fault
    [fault] = verify_shard(store, SCHEMA, replace(RULES, max_units=1), shard)
    assert "index of block 0 disagrees" in fault
    stored = (tmp_path / shard.path).read_bytes()
    for place in (0, shard.blocks[0].requests.offset + 512, len(stored) // 2, len(stored) - 1):
        damaged = stored[:place] + bytes([stored[place] ^ 1]) + stored[place + 1 :]
        (tmp_path / shard.path).write_bytes(damaged)
        [fault] = verify_shard(store, SCHEMA, RULES, shard)
        assert f"{shard.path}: damaged" in fault


def test_a_requests_block_is_found_without_reading_the_others(tmp_path):
    units = make_units(5, users=20)
    [shard] = publish(tmp_path, to_timelines(units), block_bytes=40_000).shards
    store, in_vain = ShardStore(tmp_path), []
    for entry in shard.blocks:
        stored = read_block(store, shard, entry).units.to_pylist()
        held = {unit["request_id"] for unit in stored if unit["day"]}
        assert all(may_hold_request(store, shard, entry, request) for request in held)
        in_vain += [may_hold_request(store, shard, entry, f"other {n}") for n in range(50)]
    assert np.mean(in_vain) < 0.03


def test_stock_webdataset_and_the_documented_format_give_back_the_timelines(tmp_path):
    units = [unit for unit in make_units(6) if unit["day"]]
    rules = replace(RULES, max_units=0)
    manifest = publish(tmp_path, to_timelines(units), rules=rules, block_bytes=30_000)
    paths = [str(tmp_path / shard.path) for shard in manifest.shards]
    decoded = []
    for sample in webdataset.WebDataset(paths, shardshuffle=False):
        members = [sample[f"{name}.parquet"] for name in ("units", "items", "catalog")]
        stored, items, catalog = (pq.read_table(io.BytesIO(data)).to_pylist() for data in members)
        rows = iter(items)
        for unit in stored:
            unit["known"] += unit["time"]
            unit["items"] = [next(rows) for _ in range(unit.pop("rows"))]
            for item in unit["items"]:
                item |= catalog[item.pop("entry")]
                item["time"] += unit["time"]
                for name in ("action.click", "action.order", "known.watched"):
                    item[name] = None if item[name] is None else item[name] + item["time"]
                item["feature.sales"] = list(item["feature.sales"].values())
                if np.isnan(item["feature.image"]).all():
                    item["feature.image"] = None
        decoded += stored
    assert len(manifest.shards[0].blocks) > 1
    assert decoded == units


def test_the_catalog_holds_an_items_features_but_not_those_of_a_row(tmp_path):
    [shard] = publish(tmp_path, to_timelines(make_units(0))).shards
    [sample] = webdataset.WebDataset(str(tmp_path / shard.path), shardshuffle=False)
    catalog = pq.read_table(io.BytesIO(sample["catalog.parquet"]))
    assert {"feature.price", "feature.tags", "feature.image"} < set(catalog.schema.names)
    assert "feature.score" not in catalog.schema.names
    assert len(catalog) == 31  # Thirty items, of which one changes its price.


def test_a_very_late_position_is_stored_as_the_last(tmp_path):
    unit = next(unit for unit in make_units(0) if unit["day"])
    item = unit["items"][0] | {"candidate": False, "position": 1_000_000}
    publish(tmp_path, to_timelines([unit | {"items": [item]}]))
    assert stored_examples(tmp_path)[0]["labels"][0]["positions"] == 32_767
