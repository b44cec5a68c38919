import json
from collections import Counter, defaultdict

import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.dump import dump
from ctxunits.jobs.engines import EmbeddedEngine
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records, read_ledger, read_rejected
from tests.jobs.shop import assert_worked, run

NO_TORCH = "import sys; sys.modules['torch'] = sys.modules['pyspark'] = None"


@pytest.mark.slow
def test_the_commands_run_without_torch_or_spark(worked):
    built = run("build", worked / "pipeline.yaml", before=NO_TORCH)
    assert built.returncode == 0
    assert built.stdout.splitlines() == [
        "published: 2026-03-01 to 2026-03-02",
        "rejected rows: 4 (2 duplicate, 1 orphan action, 1 outside window); see `ctxunits report`",
    ]
    dumped = run("dump", worked / "pipeline.yaml", before=NO_TORCH)
    assert_worked(map(json.loads, dumped.stdout.splitlines()), worked)


def test_rows_that_spill_to_disk_give_the_same(worked):
    config = load_config(worked / "pipeline.yaml")
    build(config, engine=EmbeddedEngine(threads=2, memory=0), buckets=3)
    assert_worked(dump(config), worked)


@pytest.mark.spark
def test_on_spark(worked, spark):
    config = load_config(worked / "pipeline.yaml")
    build(config, engine="spark", buckets=3)
    assert_worked(dump(config), worked)


def test_every_row_is_accounted_for(worked):
    config = load_config(worked / "pipeline.yaml")
    build(config)
    lake = Lake(config.output)
    records = Records.load(lake).committed.values()
    ledger = defaultdict(Counter)
    for row in read_ledger(records).to_pylist():
        ledger[row["source"]][row["entry"]] += row["rows"]
    assert ledger == {
        "shown": {"read": 13, "kept": 12, "duplicate": 1},
        "scored": {"read": 4, "kept": 4},
        "orders": {"read": 1, "kept": 1},
        "clicks": {"read": 8, "kept": 5, "duplicate": 1, "outside window": 1, "orphan action": 1},
    }
    rejected = [row for record in records for row in read_rejected(lake, record).to_pylist()]
    [orphan] = [row for row in rejected if row["reason"] == "orphan action"]
    assert (orphan["request_id"], orphan["file"]) == ("r9", str(worked / "clicks.csv"))
