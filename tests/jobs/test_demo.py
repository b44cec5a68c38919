from pathlib import Path

import pytest

from ctxunits.jobs.demo import demo
from ctxunits.pipelines.simulator import Simulation

pytestmark = pytest.mark.slow


def test_the_demo_learns_but_does_not_beat_the_truth(tmp_path):
    result = demo(tmp_path, Simulation(days=4, requests=800, users=100, items=100, max_units=4))
    assert 0.66 < result.metrics["test"]["auc"] < result.best_auc
    assert Path(result.report).is_file()
