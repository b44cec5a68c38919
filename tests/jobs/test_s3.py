"""Logs and lake on an S3 server."""

from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from types import SimpleNamespace

import fsspec
import pytest

from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.pipelines.lake import lock
from ctxunits.pipelines.lake.files import Lake
from ctxunits.schemas.errors import CtxunitsError
from tests.jobs.shop import Shop, days, march

pytestmark = pytest.mark.s3


def test_a_lakes_whole_life(s3, tmp_path):
    local, remote = Shop(tmp_path / "local"), Shop(tmp_path / "remote", output=f"{s3}/lake")
    for source in remote.settings["sources"].values():
        source["path"] = f"{s3}/{source['path']}"
    for day in (1, 2):
        for path in local.trade(day).folder.glob(f"*/{march(day)}.csv"):
            fsspec.filesystem("s3").pipe(f"{s3}/{path.parent.name}/{path.name}", path.read_bytes())
        assert remote.build().published == [march(day)]
    assert remote.build().built == {}
    assert compact(remote.config) == days(1, 2)
    assert remote.examples() == local.afresh()
    assert any(path.endswith(".tar") for path in clean(remote.config, 0).paths)
    assert forget(remote.config, ["ann"]).units == 2
    assert {example["user_id"] for example in remote.examples()} == {"bo", "cy", "di"}
    assert len(fsspec.filesystem("s3").glob(f"{s3}/lake/units/day=*/*.parquet")) == 2
    assert [day.state for day in status(remote.config)] == 2 * ["published"]


def test_a_folder_that_gains_its_first_file_while_listed_is_not_taken_for_a_file(s3, monkeypatch):
    lake = Lake(f"{s3}/lake")
    lake.store.write("locks/0", b"")

    async def too_early(*_, **__):
        return []

    monkeypatch.setattr(lake.store.filesystem.client, "_lsdir", too_early)
    assert lake.find("locks") == {}


def test_a_lease_admits_one_writer_at_a_time(s3, monkeypatch):
    # No lease runs out while a busy machine holds its writer up, and the others look again at once.
    monkeypatch.setattr(lock, "LEASE_SECONDS", 900)
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=monotonic, sleep=lambda _: None))
    lake, events = Lake(f"{s3}/lake"), []

    def write(_):
        with lock.lock(lake) as confirm:
            events.append("in")
            confirm()
            events.append("out")

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write, range(4)))
    assert events == 4 * ["in", "out"]


def test_a_silent_writer_loses_its_lease_and_is_told(s3, monkeypatch):
    lake = Lake(f"{s3}/lake")
    with lock.lock(lake) as confirm:
        monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
        monkeypatch.setattr(lock, "_heartbeat", lambda: b"silent")
        with lock.lock(lake), pytest.raises(CtxunitsError, match="took over"):
            confirm()
