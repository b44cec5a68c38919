import gzip
import json
import math
from collections import Counter

import duckdb
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.check import check
from ctxunits.jobs.config import load_config
from ctxunits.jobs.dump import dump
from ctxunits.jobs.init import PRESETS, init, write_config
from ctxunits.jobs.train import train
from tests.jobs.init import layouts


def config_for(logs, preset, folder):
    return load_config(init([logs], preset, folder / "pipeline.yaml"))


@pytest.mark.parametrize("preset", [name for name in PRESETS if hasattr(layouts, name)])
@pytest.mark.slow
def test_each_preset_builds_and_trains(preset, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    shown = getattr(layouts, preset)(logs)
    written = write_config([logs], None, tmp_path / "pipeline.yaml", False)
    assert written.preset == preset
    config = load_config(written.path)
    build(config)
    items = [item for example in dump(config) for item in example["target"]]
    assert len(items) == shown
    assert sum(config.action_names[0] in item["labels"] for item in items) == layouts.LISTS
    metrics = train(config, tmp_path / "run", max_steps=2, max_tokens=4096, max_units=8)
    assert math.isfinite(metrics["test"]["logloss"])


def counted(logs, preset, folder):
    """The reader's rows by source, the rows kept in units, and the main action's positives."""
    found = check(config_for(logs, preset, folder), sample_rows=10**7)
    kept = {name: entries.get("kept") for name, entries in found.ledger.items()}
    positives = int(found.heads["click"].basis.split()[0].replace(",", ""))
    return {name: len(source.rows) for name, source in found.sources.items()}, kept, positives


def records_in(path):
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def one(sql):
    return duckdb.sql(sql).fetchall()[0][0]


@pytest.mark.real_data
def test_ranklens_counts(data, tmp_path):
    path = data / "ranklens" / "events.jsonl.gz"
    events = records_in(path)
    kinds = Counter(event["event"] for event in events)
    shown = [(event["id"], item["id"]) for event in events for item in event.get("items", ())]
    clicks = {(event["ranking"], event["item"]) for event in events if "ranking" in event}
    rows, kept, positives = counted(path, "metarank", tmp_path)
    assert rows == {
        "rankings": len(shown),
        "interactions": kinds["interaction"],
        "items": kinds["item"],
    }
    assert (kept["rankings"], positives) == (len(set(shown)), len(clicks & set(shown)))


@pytest.mark.real_data
def test_kuairand_counts(data, tmp_path):
    folder = data / "kuairand"
    files = {"log": "log_standard*", "videos": "video_features_basic*", "users": "user_features*"}
    rows, kept, _ = counted(folder, "kuairand", tmp_path)
    assert rows == {
        name: one(f"SELECT count(*) FROM read_csv('{folder}/{file}')")
        for name, file in files.items()
    }
    distinct = f"SELECT DISTINCT user_id, tab, time_ms, video_id FROM read_csv('{folder}/log_*')"
    assert kept["log"] == one(f"SELECT count(*) FROM ({distinct})")


@pytest.mark.real_data
def test_ebnerd_counts(data, tmp_path):
    folder = data / "ebnerd"
    lists, history = f"'{folder}/behaviors.parquet'", f"'{folder}/history.parquet'"
    rows, _, positives = counted(folder, "ebnerd", tmp_path)
    assert rows == {
        "behaviors": one(f"SELECT sum(len(article_ids_inview)) FROM {lists}"),
        "history": one(f"SELECT sum(len(article_id_fixed)) FROM {history}"),
    }
    both = "list_intersect(article_ids_inview, article_ids_clicked)"
    assert positives == one(f"SELECT sum(len({both})) FROM {lists}")


@pytest.mark.real_data
def test_ubi_counts(data, tmp_path):
    path = data / "ubi" / "synthetic_queries_events.ndjson.gz"
    records = records_in(path)
    kinds = Counter(record.get("action_name") for record in records if "query_id" in record)
    assert counted(path, "ubi", tmp_path)[0] == {
        "hits": sum(len(record.get("query_response_hit_ids") or ()) for record in records),
        "impressions": kinds["impression"],
        "queries": kinds[None],
        "actions": kinds["click"] + kinds["add_to_cart"],
    }
