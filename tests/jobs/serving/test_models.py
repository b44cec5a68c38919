import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import redis
import torch
import yaml
from typer.testing import CliRunner

from ctxunits.jobs.cli import app
from ctxunits.jobs.serving.export import export
from ctxunits.jobs.serving.models import load_model, load_run
from ctxunits.jobs.serving.scorer import Scorer
from ctxunits.model.export import load_bundle
from ctxunits.model.export.bundle import read_description
from ctxunits.model.kernels import backend
from ctxunits.model.verify import verify_model
from ctxunits.schemas.errors import ConfigError, InputError
from tests.conftest import unavailable
from tests.jobs.serving.evaluated import evaluated_scores, gap
from tests.jobs.serving.running import serving
from tests.model.training.runs import flip_a_bit

SERVE = """
import json, sys, torch
from ctxunits.jobs.serving.scorer import Scorer

torch.set_num_threads(2 * torch.get_num_threads() + 3)  # more than exported it
scorer = Scorer(*sys.argv[1:])
print(json.dumps([scorer.score(request).click.tolist() for request in json.load(sys.stdin)]))
"""


@pytest.fixture(scope="module")
def bundle(shop):
    """Exported as if its action had been left untrained, which changes no score."""
    with patch("ctxunits.jobs.serving.export.untrained_in", return_value=("click",)):
        result = CliRunner().invoke(app, ["export", str(shop.run)])
    assert result.exit_code == 0, result.exception
    return shop.run / "bundle.pt2"


@pytest.mark.serving
def test_a_bundle_gives_evaluations_scores(shop, bundle):
    scorer = Scorer(bundle, shop.morning_lake)
    expected = evaluated_scores(shop.config, shop.run, "2026-03-03")
    for rows in shop.afternoon():
        scores = scorer.score(shop.request(rows, scorer.lake.until))
        assert gap(scores, expected, rows["req"][0]) < 1e-4


@pytest.mark.serving
def test_a_server_outlasts_a_broken_bundle_its_worker_and_an_emptied_redis(
    shop, bundle, small_request, redis_url, tmp_path, monkeypatch
):
    served = shutil.copy(bundle, tmp_path)
    events = {"orders": [{"uid": 1, "sku": 2, "ts": "2026-03-03T17:00:00Z"}]}
    scorer = Scorer(bundle, shop.morning_lake)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    with serving(served, "--lake", shop.morning_lake, "--store", redis_url) as server:
        assert server.ask("/events", events, {"Origin": "http://127.0.0.1"})[0] == 403
        server.post("/events", events)
        Path(served).write_bytes(b"half a bundle")
        server.score_until(lambda _: f"{served}: is not a ctxunits" in server.log, small_request)
        for worker in server.workers():
            assert int(worker.environ()["GOMP_SPINCOUNT"]) < 10_000  # or busy cores stall it
            worker.kill()
        while (answer := server.ask("/score", small_request))[0] == 503:
            assert "no worker became free" in answer[1]["error"]
        assert answer[1]["untrained_actions"] == ["click"]
        expected = scorer.score(small_request | {"history": events})
        np.testing.assert_allclose(answer[1]["click"], expected.click, atol=1e-6)

        redis.Redis.from_url(redis_url).flushall()
        assert [server.ask(*a)[0] for a in (("/score", small_request), ("/ready",))] == [503, 503]
        server.wait_until(lambda: server.ask("/ready")[0] == 200)
        click = server.post("/score", small_request)["click"]
        np.testing.assert_allclose(click, scorer.score(small_request).click, atol=1e-6)
        assert "dummy-password" not in server.log
        assert len(list(temporary.rglob("*.so"))) == len(server.workers())
    assert list(temporary.iterdir()) == []


@pytest.mark.serving
def test_a_bundle_of_format_1_names_no_actions_and_scores_the_same(
    shop, bundle, small_request, monkeypatch
):
    expected = Scorer(bundle, shop.morning_lake).score(small_request)
    description = read_description(bundle) | {"format_version": 1}
    del description["actions"]
    monkeypatch.setattr("ctxunits.model.export.bundle.read_description", lambda _: description)
    found = Scorer(bundle, shop.morning_lake).score(small_request)
    np.testing.assert_array_equal(found.actions["click"], expected.click)


@pytest.mark.serving
def test_one_bundle_serves_every_shape_in_a_process_with_no_compiler(
    shop, bundle, scorer, small_request
):
    requests = [
        {
            "fields": small_request["fields"] | {"uid": user},
            "candidates": [{"sku": item} for item in range(count)],
        }
        for user, count in [(1, 1), ("new", 1), (None, 2), (1, 300), ("new", 5_000)]
    ]
    served = subprocess.run(
        [sys.executable, "-c", SERVE, bundle, shop.morning_lake],
        input=json.dumps(requests),
        env=os.environ | {"PATH": "", "CXX": "none", "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
    )
    assert served.returncode == 0, served.stderr
    for request, click in zip(requests, json.loads(served.stdout), strict=True):
        np.testing.assert_allclose(click, scorer.score(request).click, atol=1e-4)


@pytest.mark.serving
def test_a_bundle_names_no_path_of_the_logs(shop, bundle):
    served = load_model(bundle).config.model_dump_json()
    assert "logs/" not in served
    assert shop.config.output not in served


@pytest.mark.serving
def test_the_cpp_program_scores_a_packed_batch(shop, bundle, scorer, tmp_path):
    if not shutil.which("make"):
        unavailable("the C++ program is built with make")
    folder = shutil.copytree(Path(__file__).parents[3] / "examples/cpp", tmp_path / "cpp")
    make = ["make", "-B", f"PYTHON={sys.executable}", "CXXFLAGS=-O0"]
    subprocess.run(make, cwd=folder, check=True, capture_output=True)
    request = shop.request(shop.afternoon()[-1], scorer.lake.until)
    encoded = scorer.encoder.encode(request)
    torch.save(load_bundle(bundle).inputs(encoded.batch), tmp_path / "batch.pt")

    def run(*arguments):
        return subprocess.run(
            [folder / "score", *arguments], capture_output=True, text=True, env={}
        )

    printed = np.loadtxt(run(bundle, tmp_path / "batch.pt").stdout.splitlines(), delimiter=",")
    scores = scorer.score(request)
    expected = np.column_stack([scores.exposure, scores.click])
    np.testing.assert_allclose(printed[encoded.places], expected, atol=1e-4)
    assert "libpython" not in subprocess.check_output(["ldd", folder / "score"], text=True)
    missing = run(bundle, "absent.pt")
    assert (missing.returncode, missing.stderr) == (2, "error: absent.pt: cannot be read\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"PK half a file", "is not a ctxunits bundle")],
)
def test_a_file_that_is_no_bundle_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "model.pt2").write_bytes(content)
    with pytest.raises(InputError, match=f"model.pt2: {message}"):
        load_model(tmp_path / "model.pt2")


def test_a_model_with_one_path_has_no_second_to_export(shop):
    with pytest.raises(ConfigError, match="has only one"):
        export(shop.run, path="second")


def test_a_config_that_did_not_make_the_run_is_refused(shop, tmp_path):
    written = shop.config.model_dump(mode="json")
    del written["features"]["item"]["look"]
    (tmp_path / "other.yaml").write_text(yaml.safe_dump(written, sort_keys=False))
    with pytest.raises(ConfigError, match=r"other\.yaml: it does not give the feature look"):
        load_run(shop.run, "cpu", tmp_path / "other.yaml")


@pytest.mark.serving
def test_a_damaged_bundle_is_named_before_its_code_runs(bundle, tmp_path):
    assert verify_model(bundle) == []
    copy = Path(shutil.copy(bundle, tmp_path))
    flip_a_bit(copy)
    with pytest.raises(InputError, match=r"bundle\.pt2: damaged") as raised:
        load_bundle(copy)
    assert verify_model(copy) == [str(raised.value)]


def test_a_run_whose_copy_of_the_config_has_changed_is_refused(shop, tmp_path):
    run = shutil.copytree(shop.run, tmp_path / "run")
    file = run / "pipeline.json"
    file.write_text(file.read_text().replace('"max_units": 12', '"max_units": 13'))
    with pytest.raises(InputError, match=r"pipeline\.json: damaged") as raised:
        load_model(run)
    assert verify_model(run) == [str(raised.value)]


def test_making_a_scorer_leaves_the_kernels_and_the_random_state_alone(shop):
    state = torch.get_rng_state()
    with backend.chosen("torch"):
        Scorer(shop.run, shop.morning_lake)
        assert not backend.uses_triton(torch.device("cuda"))
    assert torch.equal(torch.get_rng_state(), state)
