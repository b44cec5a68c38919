"""Nightly builds write layers upon a base, and give just the examples that a backfill does."""

import os
from collections import Counter
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import pytest

from ctxunits.jobs.build import StoppedDays
from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.dump import dump
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.jobs.steps import pack
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.packing import bases, reuse
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.pipelines.stages.days import day_of
from tests.jobs.night_shop import NightShop, inputs
from tests.jobs.plain_decoder import decode_day
from tests.jobs.shop import at, days, march

pytestmark = pytest.mark.slow


@pytest.fixture
def small_chains(monkeypatch):
    """Layers have several ranges, bases have finer ones, and four layers are enough to fold.

    A base's blocks also split within a user.
    """
    monkeypatch.setattr(reuse, "RANGE_BYTES", 200_000)
    monkeypatch.setattr(bases, "_RANGE_BYTES", 8_000)
    monkeypatch.setattr(bases, "BLOCK_BYTES", 2_000)
    monkeypatch.setattr(pack, "MOST_LAYERS", 4)
    monkeypatch.setattr(pack, "UNSETTLED_LAYERS", 1)


@pytest.fixture
def nights(tmp_path, small_chains):
    """A backfill of four days, which is the base, and then two nights."""
    shop = NightShop(tmp_path).trade(*range(1, 9))
    shop.build(days(1, 4), as_of=at(5))
    shop.night(5)
    shop.night(6)
    return shop


@pytest.mark.parametrize(
    "history",
    [
        {"max_units": 5},
        {"max_units": 7, "domain_caps": {"orders": 1, "feed": 3}},
        {"max_units": 200, "lookback": "36h"},
    ],
)
def test_nights_through_two_bases_give_a_backfills_examples(tmp_path, small_chains, history):
    shop = NightShop(tmp_path, history=history).trade(*range(1, 13))
    for day in range(1, 13):
        shop.night(day)
    assert shop.kinds() == ["base", *["layer"] * 11]
    pointers = ShardStore(shop.config.output).pointers().values()
    assert len({pointer.sets[0] for pointer in pointers}) == 3
    shop.assert_as_backfill(12)


def test_an_epoch_decodes_each_stored_block_once_and_resumes_exactly(nights):
    lake = nights.config.output
    blocks = Snapshot.open(lake).blocks()
    parts = Counter((p.shard.path, p.entry.data.offset) for b in blocks for p in b.parts)
    assert len(blocks) > 1
    assert set(parts.values()) == {1}

    def loader(**options):
        return ShardLoader(lake, max_tokens=200, lanes=3, **options)

    epoch = [batch.example_ids.tolist() for batch in loader()]
    assert sorted(chain(*epoch)) == sorted(inputs(lake))
    assert all(len(batch) == 1 or batch.instance_offsets[-1] <= 200 for batch in loader())
    ranks = [list(loader(rank=rank, world_size=2)) for rank in (0, 1)]
    in_turn = [batch.example_ids.tolist() for step in zip(*ranks, strict=True) for batch in step]
    assert [ids for ids in in_turn if ids] == epoch
    by_day = [day_of(int(time), "UTC") for batch in loader(by_day=True) for time in batch.times]
    assert (by_day, len(by_day)) == (sorted(by_day), len(inputs(lake)))

    stopped, resumed = loader(), loader()
    taken = [batch.example_ids.tolist() for batch in islice(stopped, 4)]
    nights.night(7)
    resumed.load_state_dict(stopped.state_dict())
    assert taken + [batch.example_ids.tolist() for batch in resumed] == epoch


def test_a_night_reads_no_earlier_units_and_writes_only_its_days(nights, monkeypatch):
    read, open_parquet = [], Lake.open_parquet
    monkeypatch.setattr(
        Lake, "open_parquet", lambda lake, path: read.append(path) or open_parquet(lake, path)
    )
    before = nights.sets()
    assert nights.night(7).published == days(6, 7)
    assert {path.split("/")[1] for path in read if path.startswith("units")} == {f"day={march(6)}"}
    assert {day for day, name in nights.sets().items() if before.get(day) != name} == {*days(6, 7)}


@pytest.mark.parametrize(("day", "kinds"), [(5, "bbbll"), (3, "bblll"), (1, "bbbbb")])
def test_a_late_row_reaches_later_days_from_a_layer_or_a_base(nights, day, kinds):
    late = {"req": "late", "uid": "u1", "surface": "feed", "sku": 1, "ts": at(day, 23), "pos": 1}
    nights.write("shown", day, [late | {"price": 1}], append=True)
    assert nights.night(7).published == days(day, 7)
    assert "".join(kind[0] for kind in nights.kinds()[:5]) == kinds
    nights.assert_as_backfill(7)


def test_days_that_are_only_history_get_layers_too(tmp_path):
    shop = NightShop(tmp_path).trade(*range(1, 7))
    for day in (2, 5, 6, 3):
        shop.build([march(day)], as_of=at(9))
    pointer = ShardStore(shop.config.output).pointer(str(march(6)))
    assert (len(pointer.sets), shop.kinds()) == (5, ["base", "layer", "layer", "layer"])
    clean(shop.config, 0)
    shop.assert_as_backfill(8)


def test_a_stopped_days_earlier_layer_still_feeds_later_days(nights):
    nights.night(7)
    before, shown = nights.sets(), nights.folder / f"shown/{march(6)}.csv"
    whole = shown.read_text()
    shown.write_text("".join(whole.splitlines(keepends=True)[:3]))
    with suppress(StoppedDays):
        nights.night(8)
    assert [day.state for day in status(nights.config)][5] == "stopped"
    assert before[march(6)] in ShardStore(nights.config.output).pointer(str(march(8))).sets


def test_a_changed_config_starts_a_new_base(nights):
    nights.settings["history"] = {"max_units": 9}
    nights.night(7)
    nights.night(8)
    assert nights.kinds() == [*["base"] * 6, "layer", "layer"]
    nights.assert_as_backfill(8)


@pytest.mark.parametrize("upkeep", ["compact", "forget"])
def test_nights_go_on_as_layers_after_upkeep(nights, upkeep):
    if upkeep == "compact":
        compact(nights.config)
    else:
        forget(nights.config, "u1")
    clean(nights.config, 0)
    assert len(list(Path(nights.config.output, "shards").iterdir())) == 1
    nights.night(7)
    assert nights.kinds()[-2:] == ["layer", "layer"]
    if upkeep == "compact":
        nights.assert_as_backfill(7)
    else:
        assert "u1" not in {example["user_id"] for example in nights.examples()}


def test_a_damaged_outline_is_found_and_its_days_are_packed_again(nights):
    store = ShardStore(nights.config.output)
    shard = store.manifest(nights.sets()[march(5)]).shards[0]
    path = Path(store.url(shard.path))
    data, written = bytearray(path.read_bytes()), path.stat()
    data[shard.outline.offset + 600] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    assert nights.night(7).published == days(5, 7)
    nights.assert_as_backfill(7)


def test_standalone_sets_need_no_other(nights):
    nights.settings["lake"] = {"standalone": True}
    assert nights.night(7).published == days(6, 7)
    assert nights.kinds()[-3:] == ["layer", "standalone", "standalone"]
    assert len(ShardStore(nights.config.output).pointer(str(march(7))).sets) == 1
    nights.assert_as_backfill(7)


def test_the_documented_format_is_enough_to_rebuild_the_examples(nights):
    lake = Path(nights.config.output)
    for day in days(3, 6):
        assert sorted(decode_day(lake, day), key=itemgetter("example_id")) == nights.examples(day)
    [asked] = [e for e in nights.examples(march(6)) if len(e["history"]) == 5][-1:]
    assert asked in list(dump(nights.config, request=asked["request_id"]))


@pytest.mark.spark
def test_spark_writes_layers_and_folds_them(nights, monkeypatch, spark):
    monkeypatch.setattr(pack, "MOST_LAYERS", 2)
    base = ShardStore(nights.config.output).pointer(str(march(6))).sets[0]
    nights.night(7, engine="spark", buckets=3)
    assert ShardStore(nights.config.output).pointer(str(march(7))).sets[0] != base
    nights.assert_as_backfill(7)
