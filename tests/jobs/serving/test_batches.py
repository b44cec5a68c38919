import gzip

import numpy as np
import polars as pl
import pytest
from pydantic_core import to_json
from typer.testing import CliRunner

from ctxunits.jobs.cli import app
from ctxunits.jobs.serving.batches import score_requests
from ctxunits.schemas.errors import InputError
from tests.jobs.serving.evaluated import evaluated_scores

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(shop):
    return evaluated_scores(shop.config, shop.run, "2026-03-03")


def score(shop, out, *options):
    result = CliRunner().invoke(
        app, ["score", str(shop.run), "--out", str(out), *map(str, options)]
    )
    assert result.exit_code == 0, result.exception
    return pl.read_parquet(out)


def assert_as_evaluated(scores, expected):
    wanted = [expected[key] for key in scores.select("request_id", "item_id").rows()]
    found = np.column_stack([scores[name] for name in ("click", "click_by_position", "exposure")])
    np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_shards_are_scored_with_the_logs_own_ids(shop, expected, tmp_path):
    scores = score(shop, tmp_path / "s.parquet", "--lake", shop.config.file, "--day", "2026-03-03")
    assert sorted(scores.select("request_id", "item_id").rows()) == sorted(expected)
    assert_as_evaluated(scores, expected)
    logged = shop.logs["candidates"].select(pl.col("req", "uid").cast(str), "surface", "ts")
    assert set(scores.select("request_id", "user_id", "domain", "time").rows()) <= set(
        logged.rows()
    )


def test_json_lines_are_scored_in_their_order(shop, scorer, expected, tmp_path):
    logged = shop.afternoon()[:12]
    lines = [to_json(shop.request(rows, scorer.lake.until)) for rows in logged]
    file = tmp_path / "requests.jsonl.gz"
    file.write_bytes(gzip.compress(b"\xef\xbb\xbf" + b"\r\n".join([*lines, b"", b""])))

    scores = score(shop, tmp_path / "s.parquet", "--lake", shop.morning_lake, "--requests", file)

    assert scores["item_id"].equals(pl.concat(logged)["sku"].cast(str))
    assert scores["line"].unique(maintain_order=True).to_list() == list(range(1, 13))
    assert_as_evaluated(scores, expected)


@pytest.mark.parametrize(
    ("line", "cause"), [(b"{", "not JSON"), (b"[1]", "request: it must be an")]
)
def test_a_bad_line_is_named_and_leaves_the_earlier_file(
    shop, small_request, tmp_path, line, cause
):
    requests, out = tmp_path / "requests.jsonl", tmp_path / "scores.parquet"
    requests.write_bytes(to_json(small_request) + b"\n" + line)
    out.write_text("earlier")
    with pytest.raises(InputError, match=f"requests.jsonl: line 2: {cause}"):
        score_requests(shop.run, requests, out, shop.morning_lake)
    assert out.read_text() == "earlier"
    assert sorted(tmp_path.iterdir()) == [requests, out]


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("requests.jsonl", "it holds the requests"),
        ("s3://bucket/scores.parquet", "it is a URL"),
        (".", "it is a folder"),
        ("requests.jsonl/scores.parquet", "cannot be written"),
    ],
)
def test_a_wrong_output_is_refused_before_any_work(tmp_path, monkeypatch, out, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "requests.jsonl").write_text("{}")
    with pytest.raises(InputError, match=cause):
        score_requests("no model", tmp_path / "requests.jsonl", out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["{}"]
