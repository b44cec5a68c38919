import pytest

from ctxunits.jobs.build import build
from ctxunits.jobs.config import load_config
from ctxunits.model.training import train
from ctxunits.pipelines.simulator import Simulation, simulate
from tests.model.training.runs import QUICK


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    simulation = Simulation(days=5, requests=150, users=60, items=60, pool=12, max_units=4)
    config = load_config(simulate(tmp_path_factory.mktemp("shop"), simulation).config)
    build(config)
    return config


@pytest.fixture(scope="session")
def lake(config):
    return config.output


@pytest.fixture(scope="session")
def unbroken(lake, tmp_path_factory):
    """The folder of a finished run."""
    folder = tmp_path_factory.mktemp("unbroken")
    train(lake, folder, QUICK)
    return folder
