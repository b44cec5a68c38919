"""Real processes that are killed, run out of disk, or run at once. No day is ever half there."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

from ctxunits.jobs.clean import clean
from ctxunits.jobs.forget import forget
from ctxunits.jobs.report import report
from ctxunits.pipelines.lake.erasure import inspect_set
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.lock import lock
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.schemas.errors import InputError
from tests.jobs.shop import Shop, command, days, derived_inputs, march

pytestmark = pytest.mark.slow

KILLED = -signal.SIGKILL


def suffer(shop, mishaps, *arguments):
    """A copy of the shop's lake for each mishap, after the command met it, with its exit status."""
    copies, cases = [], []
    for mishap, write in mishaps:
        copy = Shop(shop.folder, **shop.settings | {"output": f"{mishap}{write}"})
        copy.file = shop.folder / f"{mishap}{write}.yaml"
        shutil.copytree(shop.config.output, copy.config.output)
        copies.append(copy)
        cases.append([mishap, write, *arguments, str(copy.file)])
    done = subprocess.run(
        [sys.executable, "-m", "tests.jobs.mishaps", json.dumps(cases)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr, done.stderr
    return list(zip(copies, json.loads(done.stdout), strict=True))


def count_writes(shop, job):
    """How many files a job writes, on a copy of the shop's lake."""
    copy = Shop(shop.folder, **shop.settings | {"output": "counted"})
    copy.file = shop.folder / "counted.yaml"
    shutil.copytree(shop.config.output, copy.config.output)
    with mock.patch("os.fsync") as fsync:
        job(copy)
    return fsync.call_count


def requests_in_table(shop):
    return sorted(pl.read_delta(f"{shop.config.output}/units")["request_id"])


def pages(shop):
    return {path.name: path.read_text() for path in Path(shop.config.output).glob("reports/*.html")}


def test_a_build_that_dies_at_any_write_leaves_whole_days_and_the_next_recovers(tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.build()
    old = shop.examples()
    shop.trade(2).click_jam(1)
    new = shop.afresh()
    writes = range(1, count_writes(shop, Shop.build) + 1)
    mishaps = [*(("kill", write) for write in writes), *(("fill", write) for write in writes[::4])]
    outcomes = suffer(shop, mishaps, "build")
    assert [status for _, status in outcomes] == [KILLED if m == "kill" else 1 for m, _ in mishaps]

    seen = []
    for copy, _ in outcomes:
        served = copy.examples()
        stages = [old, [example for example in new if not example["history"]], new]
        seen.append(stages.index(served))
        assert len(requests_in_table(copy)) == len(set(requests_in_table(copy)))
        copy.build()
        clean(copy.config, 0)
        assert (copy.examples(), len(requests_in_table(copy))) == (new, 8)
        assert copy.build().built == {}
        left = pages(copy)
        report(copy.config)
        assert left == pages(copy)
        assert not [path for path in copy.lake_files() if path.suffix == ".partial"]
    assert set(seen) == {0, 1, 2}


def test_forget_that_is_killed_is_finished_by_the_next_build(tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    shop.build()
    writes = count_writes(shop, lambda copy: forget(copy.config, "ann"))
    kills = [("kill", write) for write in range(2, writes, 2)]
    for copy, status in suffer(shop, kills, "forget", "--user", "ann"):
        assert status == KILLED
        copy.build()
        assert {example["user_id"] for example in copy.examples()} == {"bo", "cy", "di"}
        store = ShardStore(copy.config.output)
        for folder in Path(copy.config.output).glob("shards/*"):
            assert inspect_set(store, {hash_id("ann")}, folder.name) is not None
        erased = derived_inputs(Snapshot.open(copy.config.output))
        assert copy.build(rebuild=True).published == days(1, 2)
        assert derived_inputs(Snapshot.open(copy.config.output)) == erased
        assert len(requests_in_table(copy)) == 6


def test_a_backfill_and_a_daily_run_of_one_day_take_turns(tmp_path):
    shop = Shop(tmp_path).trade(1, 2)
    with lock(Lake(shop.config.output)):
        runs = [
            subprocess.Popen(
                command("build", shop.file, *options), stderr=subprocess.PIPE, text=True
            )
            for options in ([], ["--day", march(2)])
        ]
        assert all("waiting for another writer" in run.stderr.readline() for run in runs)
        assert shop.sets() == {}
    for run in runs:
        run.communicate()
    assert [run.returncode for run in runs] == [0, 0]
    assert (shop.examples(), len(requests_in_table(shop))) == (shop.afresh(), 8)


def test_an_unreadable_file_stops_only_the_days_near_it(tmp_path):
    shop = Shop(tmp_path).trade(1, 2, 3, 4, 5, 6)
    (tmp_path / "clicks" / "2026-03-03.csv").write_bytes(b"\xff\xfe\x00\x01" * 9)
    with pytest.raises(InputError, match=r"2026-03-02 was stopped: .*2026-03-03\.csv") as stopped:
        shop.build()
    assert (list(stopped.value.result.stopped), stopped.value.exit_code) == (days(2, 4), 2)
    assert list(shop.sets()) == [march(1), *days(5, 6)]
    shop.trade(3).build()
    assert shop.examples() == shop.afresh()


def test_an_unreadable_file_that_could_hold_any_day_changes_nothing(tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.settings["sources"]["clicks"]["path"] = "clicks"
    shop.build()
    before = shop.lake_files()
    shop.trade(2)
    (tmp_path / "clicks" / "2026-03-02.csv").write_bytes(b"\xff\xfe\x00\x01" * 9)
    with pytest.raises(InputError, match=r"2026-03-02\.csv"):
        shop.build()
    assert shop.lake_files() == before
