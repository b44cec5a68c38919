import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.model.training import train
from ctxunits.pipelines.simulator import Simulation, simulate
from tests.model.training.runs import last_weights, quick


@pytest.mark.slow
def test_the_weekday_is_learned_only_once_one_has_come_twice(tmp_path):
    simulation = Simulation(days=10, requests=20, users=10, items=30, max_units=2)
    config = load_config(simulate(tmp_path, simulation).config)
    build(config)

    def rows_in_use(name, **options):
        train(config.output, tmp_path / name, quick(epochs=1), **options)
        (table,) = [w for key, w in last_weights(tmp_path / name).items() if "weekday" in key]
        return int(table.any(dim=1).sum())

    assert rows_in_use("week", days=(None, "2026-03-09")) == 0
    assert rows_in_use("continued", start_from=tmp_path / "week") > 0
    assert rows_in_use("eight days") >= 7
