import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.online.encoder import Encoder
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import InputError

START = 1_772_359_200
LOGS = {
    "asked": [
        {"q": f"q{n}", "who": "ann", "at": START + 600 * n, "text": f"绿茶 {n}"} for n in range(3)
    ],
    "hits": [{"q": f"q{n}", "docs": "a b c", "seen": True} for n in range(3)],
    "clicks": [
        {"q": "q0", "doc": "b", "at": START + 5},
        {"q": "q1", "doc": "a", "at": START + 1200},
    ],
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Only a source of requests has the user, time and context, and lists are delimited text."""
    folder = tmp_path_factory.mktemp("logs")
    sources = {
        "asked": {
            "role": "requests",
            "columns": {"request_id": "q", "user_id": "who", "time": "at", "query": "text"},
        },
        "hits": {
            "role": "exposures",
            "split": {"docs": " "},
            "explode": "docs",
            "where": "seen",
            "columns": {"request_id": "q", "item_id": "docs"},
        },
        "clicks": {
            "role": "actions",
            "action": "click",
            "columns": {"request_id": "q", "item_id": "doc", "time": "at"},
        },
    }
    for name, rows in LOGS.items():
        pl.DataFrame(rows).write_parquet(folder / f"{name}.parquet")
        sources[name]["path"] = f"{name}.parquet"
    features = {"context": {"query": "text"}, "derived": {"item_statistics": False}}
    config = parse_config({"sources": sources, "features": features}, folder / "pipeline.yaml")
    build(config)
    snapshot = Snapshot.open(config.output)
    (block,) = snapshot.blocks()
    return Encoder(config, snapshot.schema, snapshot.rules, None), snapshot.gatherer(block)


def inputs(batch):
    query = vars(batch.units.features["query"])
    units = batch.units.features | {"query": query, "ages": batch.units.ages}
    return [batch.example_ids, batch.unit_offsets, units, vars(batch.items)]


def test_with_no_lake_a_request_is_encoded_as_its_logged_example(built):
    encoder, gatherer = built
    fields = LOGS["asked"][-1] | {"docs": "c a b"}
    encoded = encoder.encode({"fields": fields, "history": LOGS})
    np.testing.assert_equal(inputs(encoded.batch), inputs(gatherer.batch(np.array([2]))))
    assert encoded.batch.items.feedback.sum() == 1
    assert encoded.candidates.rows["item_id"].to_list() == ["c", "a", "b"]


def test_candidates_beside_a_list_in_the_row_are_refused(built):
    request = {"fields": LOGS["asked"][-1] | {"docs": "a b"}, "candidates": [{"doc": "c"}]}
    with pytest.raises(InputError, match=r"send the list as fields\.docs"):
        built[0].encode(request)
    pages = built[0].encode(request | {"candidates": [{"docs": "c"}, {"docs": "d e"}]})
    assert pages.candidates.rows["item_id"].to_list() == ["c", "d", "e"]


def test_a_request_that_its_source_of_requests_cannot_read_is_refused(built):
    with pytest.raises(InputError, match=r"cannot be read as asked.*no time"):
        built[0].encode({"fields": {"q": "q9", "who": "ann", "docs": "a"}})


@pytest.mark.slow
def test_encoding_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; import ctxunits.pipelines.online.encoder"
    subprocess.run([sys.executable, "-c", code], check=True)
