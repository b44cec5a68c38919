"""Bayes' rule learns from a user's earlier lists, and from nothing later."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from benchmarks.models import ceiling as bayes
from ctxunits.model.training.metrics import auc
from ctxunits.pipelines.simulator import Simulation, simulate

FEW_USERS = Simulation(days=2, requests=100, users=5, anonymous=0, max_units=16)


@pytest.mark.parametrize("world", ["shop", "cafes"])
@pytest.mark.slow
def test_scores_follow_earlier_clicks_and_never_their_own(tmp_path, monkeypatch, world):
    simulation = replace(FEW_USERS, world=world)
    simulate(tmp_path, simulation)
    monkeypatch.setattr(bayes, "auc", lambda scores, labels: (scores, labels))
    scores, labels = bayes.ceiling(tmp_path, simulation, imagined=256)
    assert auc(scores, labels) > 0.7

    def scores_without_clicks(day, chosen):
        file = tmp_path / "truth" / f"{simulation.start + timedelta(day)}.parquet"
        truth = pl.read_parquet(file).with_columns(clicked=pl.col("clicked") & ~chosen)
        truth.write_parquet(file)
        return bayes.ceiling(tmp_path, simulation, imagined=256)

    lists = pl.read_parquet([tmp_path / "logs" / name / "*" for name in ("search", "feed")])
    is_last = pl.col("req").is_in(lists.group_by("uid").agg(pl.max("req"))["req"].to_list())
    unmoved, fewer = scores_without_clicks(1, is_last)
    assert fewer.sum() < labels.sum()
    np.testing.assert_array_equal(unmoved, scores)
    assert not np.allclose(scores_without_clicks(0, pl.lit(True))[0], scores)
