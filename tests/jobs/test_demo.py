import re
import shlex
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ctxunits.jobs import demo
from ctxunits.jobs.cli import app
from ctxunits.pipelines.simulator import Simulation
from tests.jobs.serving.running import serving

pytestmark = pytest.mark.slow


def test_the_demo_learns_without_beating_the_truth_and_its_last_lines_work(tmp_path, monkeypatch):
    small = Simulation(days=4, requests=800, users=100, items=100, max_units=4)
    monkeypatch.setattr(demo, "demo", partial(demo.demo, simulation=small))
    printed = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False).stdout
    auc, best = map(float, re.search(r"Test AUC (\S+); .* would give (\S+)", printed).groups())
    assert 0.66 < auc < best
    assert Path(re.search("Report: (.+)", printed)[1]).is_file()
    serve, (_, url, _, body) = map(shlex.split, printed.splitlines()[-2:])
    assert serve[:2] == ["ctxunits", "serve"]
    with serving(*serve[2:]) as server:
        reply = server.post(url.removeprefix("http://127.0.0.1:8000"), body.encode())
    assert len(reply["click"]) == 2
    assert not any(reply[key] for key in ("unknown_keys", "unknown_domain", "missing_features"))
