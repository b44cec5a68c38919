"""Checks of the reference itself, so that agreeing with it means something."""

from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.jobs.config import load_config, parse_config
from tests.reference.awkward import TIME_FORMATS, awkward_case
from tests.reference.examples import World, dealt_sizes, expect
from tests.reference.rows import read_records

FAR_FUTURE = 2**42


def shaped_like(model, value):
    """`value` without the keys that `model` lacks."""
    if isinstance(model, dict):
        return {key: shaped_like(model[key], value[key]) for key in model}
    if isinstance(model, list):
        return [shaped_like(*pair) for pair in zip(model, value, strict=True)]
    return value


def in_order(lines):
    for line in lines:
        line["target"].sort(key=lambda item: item["item_id"])
    return sorted(lines, key=lambda line: (line["request_id"], line["target"][0]["item_id"]))


def test_gives_the_worked_example(worked):
    config = load_config(worked / "pipeline.yaml")
    records = {name: read_records(source.path[0]) for name, source in config.sources.items()}
    lines = in_order(read_records(str(worked / "expected.jsonl")))
    assert shaped_like(lines, in_order(expect(records, config, FAR_FUTURE).pages)) == lines


@pytest.mark.parametrize("seed", range(3))
def test_awkward_logs_meet_every_fate_and_the_ledger_balances(seed):
    case = awkward_case(seed)
    ledger = expect(case.records, parse_config(case.config), case.as_of).ledger
    fates = Counter()
    for (_, fate), rows in ledger.items():
        fates[fate] += rows
    del fates["user differs"]  # Such rows are also counted as kept.
    assert 2 * fates["read"] == fates.total()
    assert fates.keys() >= {
        *("kept", "duplicate", "no time", "no item", "no user", "past span", "nothing shown"),
        *("orphan action", "outside window", "ambiguous", "filtered"),
    }


def test_the_seeds_of_a_range_build_deal_every_way_of_writing(tmp_path):
    paths = [awkward_case(seed).write(tmp_path / str(seed), seed) for seed in range(8)]
    sources = [source for path in paths for source in load_config(path).sources.values()]
    assert {source.time_format for source in sources} == {None, *TIME_FORMATS}
    assert any("COALESCE" in source.columns.get("item_id", "") for source in sources)
    assert any(b'27\\"' in file.read_bytes() for file in tmp_path.rglob("*.csv"))
    assert any(pa.binary() in pq.read_schema(file).types for file in tmp_path.rglob("*.parquet"))
    assert any(tmp_path.glob("*/shown/uncommitted.*"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_deleting_the_future_changes_no_history(seed):
    case = awkward_case(seed, visits=15)
    config = parse_config(case.config)
    world = World(case.records, config, FAR_FUTURE)
    targets = [unit.first for unit in world.units if unit.first.role != "events"]
    for target in targets:
        past = World(case.records, config, target.time - 1)
        assert past.history(target.user_id, target.time) == world.history(
            target.user_id, target.time
        )
    assert any(world.history(target.user_id, target.time) for target in targets)


def test_long_pages_are_dealt_evenly():
    assert dealt_sizes(300, 300) == [300]
    assert dealt_sizes(601, 300) == [200, 200, 201]
