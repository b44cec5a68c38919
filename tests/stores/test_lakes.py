"""Logs, lake and shards on each store."""

import json
import time
from datetime import date, timedelta

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from torch.utils.data import DataLoader

from ctxunits.jobs.build import build
from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.jobs.train import train
from ctxunits.jobs.verify import verify
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.lake import log_copy
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.names import LOG
from ctxunits.pipelines.lake.units_table import UnitsFile, UnitsTable
from ctxunits.schemas.errors import CtxunitsError, DamagedFile, InputError, StoreError
from tests.jobs.shop import Shop, days, march
from tests.pipelines.shards.made import make_units, publish, to_timelines
from tests.stores.conftest import OBJECT_STORES, on

pytestmark = pytest.mark.slow

DAY = date(2026, 3, 1)
SCHEMA = pa.schema({"day": pa.date32(), "user_hash": pa.int64()})


def shops(store, tmp_path):
    """A shop on the disk, and one whose logs and lake are on the store."""
    remote = Shop(tmp_path / "remote", output=f"{store.url}/lake")
    for source in remote.settings["sources"].values():
        source["path"] = f"{store.url}/{source['path']}"
    return Shop(tmp_path / "local"), remote


def upload(store, shop, day):
    for path in shop.trade(day).folder.glob(f"*/{march(day)}.csv"):
        store.put(f"{path.parent.name}/{path.name}", path.read_bytes())


def test_a_lakes_whole_life(store, tmp_path):
    local, remote = shops(store, tmp_path)
    for day in (1, 2):
        upload(store, local, day)
        assert remote.build().published == [march(day)]
    assert remote.build().built == {}
    assert compact(remote.config) == days(1, 2)
    assert remote.examples() == local.afresh()
    assert clean(remote.config).paths == []
    assert any(path.endswith(".tar") for path in clean(remote.config, 0).paths)
    assert forget(remote.config, ["ann"]).units == 2
    assert {example["user_id"] for example in remote.examples()} == {"bo", "cy", "di"}
    assert (
        sum(path.startswith("units/day=") for path in Lake(remote.config.output).find("units")) == 2
    )
    assert [day.state for day in status(remote.config)] == 2 * ["published"]
    assert not verify(remote.config)
    if store.kind == "s3":
        assert sorted(set(remote.units()["user_id"])) == ["bo", "cy", "di"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A shop with a lake on the disk, and the loss of a model that was trained there."""
    training = {"epochs": 1, "options": {"embeddings": {"item_rows": 100, "rows": 100}}}
    shop = Shop(tmp_path_factory.mktemp("trained"), training=training).trade(1, 2, 3)
    shop.build()
    return shop, train(shop.config, shop.folder / "run")["test"]["logloss"]


def test_a_model_trains_on_the_store_as_on_a_disk(store, trained, tmp_path):
    shop, loss = trained
    for path in shop.lake_files():
        if (relative := path.relative_to(shop.folder)).parts[1] in ("days", "shards"):
            store.put(relative, path.read_bytes())
    run = train(f"{store.url}/lake", tmp_path / "run", shop.config.training)
    assert run["test"]["logloss"] == loss


@on(*OBJECT_STORES)
def test_shards_stream_through_faults_and_forks(store, tmp_path, impatient):
    def ids(batches):
        return [batch.example_ids.tolist() for batch in batches]

    def first_read_fails(request):
        key = (request.path, request.headers["Range"] or request.headers["x-ms-range"])
        if key[1] and key not in failed:
            failed[key] = ((503, ""), "hang up", "half")[len(failed) % 3]
            return failed[key]
        return None

    failed, timelines = {}, to_timelines(make_units(0, users=24))
    for lake in (tmp_path, f"{store.url}/lake"):
        publish(lake, timelines, block_bytes=200_000, shard_bytes=50_000)
    expected = ids(ShardLoader(tmp_path, max_tokens=2000))
    loader = ShardLoader(f"{store.url}/lake", max_tokens=2000)
    assert ids(DataLoader(loader, batch_size=None, num_workers=1, timeout=300)) == expected
    store.front.fault = first_read_fails
    assert ids(ShardLoader(f"{store.url}/lake", max_tokens=2000)) == expected
    assert len(set(failed.values())) == 3


@on("s3")
def test_an_outage_is_no_damage_and_stops_no_day(store, tmp_path, impatient):
    local, remote = shops(store, tmp_path)
    upload(store, local, 1)
    remote.build()
    upload(store, local, 2)

    def outage(request):
        is_read = request.command in ("GET", "HEAD") and "prefix=" not in request.path
        return "hang up" if is_read and part in request.path else None

    for part, job in {"records": status, "/units/day": verify, "shown/2026-03-02": build}.items():
        store.front.fault = outage
        with pytest.raises(StoreError, match=f"{part}.*cannot be read") as raised:
            job(remote.config)
        assert not isinstance(raised.value, InputError)
    store.front.fault = None
    assert not verify(remote.config)


def test_a_files_time_is_the_stores_own(store):
    lake = Lake(f"{store.url}/lake")
    for path in ("reports/a", "reports/b"):
        lake.store.write(path, b"x")
    listed = lake.find("reports")
    assert listed == lake.find("reports") == lake.find("reports", deep=False)
    assert abs(listed["reports/a"].written.timestamp() - time.time()) < 3600


def test_a_folder_that_gains_its_first_file_while_listed_is_not_taken_for_a_file(s3, monkeypatch):
    lake = Lake(f"{s3}/lake")
    lake.store.write("locks/0", b"")

    async def too_early(*_, **__):
        return []

    monkeypatch.setattr(lake.store.filesystem.client, "_lsdir", too_early)
    assert lake.find("locks") == {}


def commit(table, number):
    file = UnitsFile(f"units/day={DAY}/{number:032x}.parquet", DAY, 1, 1, (0, 0))
    table.replace_days({DAY: [file]}, SCHEMA)
    return file


def test_of_two_commits_of_one_version_the_second_fails(store):
    lake = Lake(f"{store.url}/lake")
    commit(UnitsTable(lake, False), 0)
    first, second = UnitsTable(lake, True), UnitsTable(lake, True)
    file = commit(first, 1)
    with pytest.raises(CtxunitsError, match="another writer changed the table"):
        commit(second, 2)
    assert UnitsTable(lake, True).files == {DAY: [file]}


@on("s3")
def test_the_log_is_read_from_its_checkpoint_and_expires(store, monkeypatch):
    lake = Lake(f"{store.url}/lake")
    commit(table := UnitsTable(lake, False), 0)
    table._table.alter.set_table_properties({"delta.checkpointInterval": "3"})
    files = [commit(table, number) for number in range(1, 5)]
    store.front.fetched.clear()
    assert UnitsTable(lake, True).files == {DAY: files[-1:]}
    assert sum(path.endswith(".json") for path in store.front.fetched) == 2

    monkeypatch.setattr(log_copy, "_LOG_RETENTION", timedelta(minutes=-1))
    files = [commit(table, number) for number in range(5, 8)]
    assert sum(path.endswith(".json") for path in lake.find(LOG)) == 2
    assert json.loads(lake.read(f"{LOG}/_last_checkpoint"))["version"] == 8
    [uri] = DeltaTable(lake.url("units")).file_uris()
    assert uri.endswith(files[-1].path)


@on("s3")
def test_replaced_units_stay_for_the_retention_time(store):
    lake = Lake(f"{store.url}/lake")
    table = UnitsTable(lake, False)
    old, new = (commit(table, number) for number in (0, 1))
    for file in (old, new):
        lake.store.write(file.path, b"x")
    assert UnitsTable(lake, True).expired_files(1) == []
    assert UnitsTable(lake, True).expired_files(0) == [old.path]


@on("s3")
def test_a_damaged_commit_is_named(store):
    lake = Lake(f"{store.url}/lake")
    commit(UnitsTable(lake, False), 0)
    lake.store.write(path := f"{LOG}/{1:020}.json", b'{"add": ')
    with pytest.raises(DamagedFile, match=path):
        UnitsTable(lake, True)
