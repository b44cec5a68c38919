import json
import subprocess
import sys

import polars as pl
import pytest
from typer.testing import CliRunner

from ctxunits.jobs.cli import app
from ctxunits.jobs.config import load_config
from ctxunits.jobs.dump import dump, dump_table
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import InputError
from tests.pipelines.shards.made import (
    SCHEMA,
    expected_history,
    id_hash,
    make_units,
    publish,
    to_timelines,
)

UNITS = make_units(0, users=12)
TARGETS = {unit["request_id"]: unit for unit in UNITS if unit["day"]}
CONFIG = """
output: lake
sources:
  shown: {role: exposures, path: a.csv, domain: feed, columns: {user_id: u, item_id: i, time: t}}
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    publish(folder / "lake", to_timelines(UNITS), block_bytes=6_000)
    (folder / "pipeline.yaml").write_text(CONFIG)
    return load_config(folder / "pipeline.yaml")


def test_examples_show_the_logs_own_ids_and_only_what_was_known(config):
    examples = list(dump(config))
    assert {example["request_id"] for example in examples} == set(TARGETS)
    for example in examples:
        unit = TARGETS[example["request_id"]]
        assert all(example[key] == unit[key] for key in ("user_id", "domain", "time"))
        shown = {item["item_id"]: item for item in unit["items"] if not item["candidate"]}
        for item in example["target"]:
            row = shown.get(item["item_id"], {"closed": 3})
            assert item == {
                "item_id": item["item_id"],
                "exposed": item["item_id"] in shown,
                "position": row.get("position"),
                "labels": [name for name in SCHEMA.actions if row.get(f"action.{name}")],
                "masked": [n for bit, n in enumerate(SCHEMA.actions) if ~row["closed"] >> bit & 1],
            }
        for found, known in zip(example["history"], expected_history(UNITS, unit), strict=True):
            assert id_hash(found["domain"]) == known["domain"]
            assert round((example["time"] - found["time"]) / 1000) == known["age"]
            assert [
                (id_hash(i["item_id"]), i["position"], i["feedback"]) for i in found["items"]
            ] == [
                (
                    item["item_id"],
                    item["position"] or None,
                    [[], ["click"], ["order"], ["click", "order"]][item["feedback"]],
                )
                for item in known["items"]
            ]


def test_a_day_or_a_request_is_picked_out_and_a_request_reads_few_blocks(config, monkeypatch):
    examples = list(dump(config))
    of_day = [e for e in examples if str(TARGETS[e["request_id"]]["day"]) == "2026-03-02"]
    assert list(dump(config, day="2026-03-02")) == of_day

    fetched, fetch = [], Snapshot.fetch
    monkeypatch.setattr(
        Snapshot, "fetch", lambda s, block: fetched.append(block) or fetch(s, block)
    )
    request = examples[50]["request_id"]
    assert list(dump(config, request=request)) == [
        e for e in examples if e["request_id"] == request
    ]
    assert len(fetched) <= 2 < len(Snapshot.open(config.output).blocks()) / 10
    with pytest.raises(InputError, match="request r9 has no example"):
        list(dump(config, request="r9"))


@pytest.mark.slow
def test_the_command_runs_without_torch_and_stops_quietly_when_its_reader_does(config):
    script = "import sys; sys.modules['torch'] = None; from ctxunits.jobs.cli import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", script, "dump", config.file],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        first = process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert json.loads(first) == next(dump(config))


@pytest.mark.slow
def test_the_table_has_a_row_for_each_candidate_with_what_was_known_then(shop):
    shop.trade(1, 2, 3).build()
    out = shop.folder / "table.parquet"
    result = CliRunner().invoke(app, ["dump", str(shop.file), "--table", str(out)])
    assert result.stdout == f"{out}: 24 candidates\n"
    rows = pl.read_parquet(out).filter(request_id="ann3").sort("position")
    expected = {
        "item_id": ["tea", "jam"],
        "label_click": [True, False],
        "price": [3, 3],
        "local_hour": [10, 10],
        "local_weekday": [2, 2],
        "item_statistics.shown": [8, 8],
        "item_statistics.click_count": [8, 0],
        "history_of_item_id.click_rate": [1, 0],
        "user_activity.all.1h.shown": [0, 0],
        "user_activity.all.28d.shown": [4, 4],
        "user_activity.own_domain.28d.click_rate": [0.5, 0.5],
        "user_activity.seconds_since_last": [86_400, 86_400],
    }
    assert rows.select(list(expected)).to_dict(as_series=False) == expected
    assert dump_table(shop.config, out, request="bo2") == 2
    with pytest.raises(InputError, match="request bo9 has no example"):
        dump_table(shop.config, out, request="bo9")
