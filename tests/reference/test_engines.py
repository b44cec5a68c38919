"""Both engines against the reference, however the rows are ordered and the work is divided."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random

import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.jobs.engines.embedded import EmbeddedEngine
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import Records
from tests.reference.awkward import DAYS, MINUTE, USERS, awkward_case
from tests.reference.built import assert_same_examples, comparable, published
from tests.reference.examples import expect
from tests.reference.rows import midnight

pytestmark = pytest.mark.slow


def prepare(case, folder, order):
    config = load_config(case.write(folder, order))
    return config, expect(case.records, config, case.as_of)


def assert_examples_agree(config, expected):
    assert_same_examples(published(config), expected.pages, config.targets.max_items)


def assert_all_agrees(config, expected):
    assert_examples_agree(config, expected)
    ledger = Counter()
    for record in Records.load(Lake(config.output)).latest.values():
        for source, entries in record.metrics.ledger.items():
            ledger.update({(source, entry): rows for entry, rows in entries.items()})
    assert comparable(ledger) == comparable(expected.ledger)


@pytest.mark.parametrize("seed", range(8))
def test_a_range_build(seed, tmp_path):
    case = awkward_case(seed)
    config, expected = prepare(case, tmp_path, order=seed)
    build(config, as_of=case.as_of_time, buckets=[1, 2, 3, 7, 1][seed % 5])
    assert_all_agrees(config, expected)


def shuffle_in_small_pieces(monkeypatch):
    for constant, value in {
        "pipelines.stages.rows.WORTH_RUNS": 2,
        "jobs.engines.shuffle_blocks.WORTH_RUNS": 2,
        "jobs.engines.shuffle_blocks._SHARE_BYTES": 1,
        "jobs.engines.shuffle_blocks._PIECE_ROWS": 20,
        "pipelines.stages.spool._FRAME_ROWS": 16,
    }.items():
        monkeypatch.setattr(f"ctxunits.{constant}", value)


def test_the_paths_that_only_large_logs_take(tmp_path, monkeypatch):
    shuffle_in_small_pieces(monkeypatch)
    monkeypatch.setattr("ctxunits.pipelines.lake.units_table._ROW_GROUP_UNITS", 8)
    case = awkward_case(3)
    config, expected = prepare(case, tmp_path, order=3)
    build(config, engine=EmbeddedEngine(memory=0), as_of=case.as_of_time, buckets=3)
    assert_all_agrees(config, expected)


@pytest.mark.parametrize(
    ("engine", "most"),
    [("local", 1000), ("local", 0), pytest.param("spark", 1000, marks=pytest.mark.spark)],
)
def test_logins_in_logs_that_name_every_user(engine, most, tmp_path, monkeypatch, request):
    """Such logs shuffle only the requests of actions that name another user, if those are few."""
    if engine == "spark":
        request.getfixturevalue("spark")
    monkeypatch.setattr("ctxunits.jobs.engines.shuffle_blocks.WORTH_RUNS", 40)
    monkeypatch.setattr("ctxunits.jobs.engines.user_shuffles._MOST_FOREIGN", most)
    case = awkward_case(5)
    for name in ("shown", "scored", "clicks", "buys"):
        case.records[name] = [r for r in case.records[name] if str(r["uid"]).strip() in USERS]
    config, expected = prepare(case, tmp_path, order=5)
    build(config, engine=engine, as_of=case.as_of_time, buckets=3)
    assert expected.ledger["clicks", "user differs"]
    assert_all_agrees(config, expected)


@pytest.mark.parametrize("seed", [9, 12])
def test_days_built_singly_in_any_order(seed, tmp_path):
    case = awkward_case(seed, visits=40)
    config, expected = prepare(case, tmp_path, order=seed)
    for day in Random(seed).sample(expected.days, len(expected.days)):
        build(config, [day], as_of=case.as_of_time, buckets=1 + day.day % 2)
    assert_examples_agree(config, expected)


@pytest.mark.parametrize("seed", [18])
def test_builds_as_time_passes_end_where_one_build_does(seed, tmp_path):
    case = awkward_case(seed, visits=40)
    config, expected = prepare(case, tmp_path, order=seed)
    for day in DAYS[1:]:
        then = replace(case, as_of=midnight(day, config.timezone) + MINUTE)
        build(config, as_of=then.as_of_time)
        assert_all_agrees(config, expect(case.records, config, then.as_of))
    build(config, as_of=case.as_of_time)
    assert_all_agrees(config, expected)


@pytest.mark.spark
def test_spark_and_the_embedded_engine_take_turns_on_days(spark, tmp_path):
    case = awkward_case(6, visits=40)
    config, expected = prepare(case, tmp_path, order=101)
    for day, engine in zip(expected.days, cycle(["local", "spark"])):
        build(config, [day], engine=engine, as_of=case.as_of_time, buckets=2)
    assert_examples_agree(config, expected)


def assert_the_command_agrees(master, folder, **environment):
    case = awkward_case(2)
    config, expected = prepare(case, folder, order=102)
    command = [Path(sys.executable).with_name("ctxunits"), "build", config.file, "--buckets=4"]
    command += ["--engine=spark", f"--master={master}", f"--as-of={case.as_of_time.isoformat()}"]
    subprocess.run(command, env=os.environ | environment, check=True, cwd=folder, timeout=600)
    assert_all_agrees(config, expected)


@pytest.mark.spark
def test_spark_with_executors_in_processes_of_their_own(java, tmp_path):
    import pyspark

    home = str(Path(pyspark.__file__).parent)
    assert_the_command_agrees("local-cluster[2,1,1024]", tmp_path, SPARK_HOME=home)


@pytest.mark.spark
def test_spark_connect_from_a_client_with_no_java(connect_server, tmp_path):
    assert_the_command_agrees(connect_server, tmp_path, JAVA_HOME=str(tmp_path / "none"))
