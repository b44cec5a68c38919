import re
from functools import partial
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ctxunits.jobs import demo
from ctxunits.jobs.cli import app
from ctxunits.pipelines.simulator import Simulation

pytestmark = pytest.mark.slow


def test_the_demo_learns_but_does_not_beat_the_truth(tmp_path, monkeypatch):
    small = Simulation(days=4, requests=800, users=100, items=100, max_units=4)
    monkeypatch.setattr(demo, "demo", partial(demo.demo, simulation=small))
    printed = CliRunner().invoke(app, ["demo", str(tmp_path)], catch_exceptions=False).stdout
    auc, best = map(float, re.search(r"Test AUC (\S+); best possible (\S+)", printed).groups())
    assert 0.66 < auc < best
    assert Path(re.search("Report: (.+)", printed)[1]).is_file()
