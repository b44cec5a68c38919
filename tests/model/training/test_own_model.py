"""A network from outside the package. The tests of `export` and `compare` take it further."""

import pytest
from torch import nn

from ctxunits.model.networks.catalog import network_config
from ctxunits.model.networks.ranker import LossTerm
from ctxunits.model.training import train
from ctxunits.schemas.errors import ConfigError
from examples.gated import Gated
from tests.model.training.runs import QUICK, assert_same_weights, quick

OWN = {"model": "examples.gated:Gated", "max_steps": 4}


class Uncounted(Gated):
    def own_loss_rows(self, batch):
        return {}


class Forgetful(Gated):
    def own_losses(self, batch, candidates, predictions):
        return {}


class Clashing(Gated):
    def own_losses(self, batch, candidates, predictions):
        return {"click": LossTerm(candidates.sum(), 1)}


class Overriding(Gated):
    def losses(self, batch):
        return super().losses(batch) | {"more": LossTerm(self.layer.weight.sum(), 1)}


class DenseTable(Gated):
    def __init__(self, config, schema):
        super().__init__(config, schema)
        self.shops = nn.Embedding(100_000, 2)


@pytest.mark.slow
def test_it_resumes_and_its_own_loss_is_trained(lake, tmp_path, capsys):
    whole = train(lake, tmp_path / "whole", quick(**OWN))
    assert "sparsity" in capsys.readouterr().err
    train(lake, tmp_path / "resumed", quick(**OWN | {"max_steps": 2}))
    train(lake, tmp_path / "resumed", quick(**OWN))
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")

    without = quick(**OWN, options=QUICK.options | {"sparsity_weight": 0})
    assert train(lake, tmp_path / "without", without)["test"] != whole["test"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "paths", "message"),
    [
        ("Uncounted", 1, "'sparsity' would be dropped"),
        ("Forgetful", 1, "'sparsity' has rows, but"),
        ("Clashing", 1, "two terms of the loss are named 'click'"),
        ("Overriding", 1, "'more' would be dropped"),
        ("Overriding", 2, "two paths would drop what Overriding.losses adds"),
        ("DenseTable", 1, "shops is an id table, so it needs sparse=True"),
    ],
)
def test_a_mistake_in_it_is_an_error(lake, tmp_path, name, paths, message):
    options = QUICK.options | {"paths": {"count": paths}}
    with pytest.raises(ConfigError, match=message):
        train(lake, tmp_path, quick(model=f"{__name__}:{name}", options=options))


def test_it_is_found_in_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "beside_me.py").write_text("from examples.gated import Gated as Net")
    monkeypatch.chdir(tmp_path)
    assert network_config("beside_me:Net", "large").width == 1024


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("no_such_package.net:Net", "cannot be imported .No module named 'no_such_package'"),
        ("examples.gated:Gate", "has no attribute 'Gate'.$"),
        ("examples.gated:GatedConfig", "is not a subclass of"),
        ("examples.gated:Network", "must define represent"),
    ],
)
def test_a_wrong_name_says_why(model, message):
    with pytest.raises(ConfigError, match=message):
        network_config(model, "tiny")
