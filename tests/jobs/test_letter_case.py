"""Names that differ only in case, which a Delta table's columns cannot."""

import polars as pl
import pytest

from ctxunits.schemas.errors import ConfigError
from tests.jobs.shop import Shop


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"features": {"item": {"price": "numeric", "Price": "numeric"}}}, "features.item.Price"),
        ({"features": {"context": {"a": "numeric"}, "user": {"A": "text"}}}, "features.user.A"),
        ({"actions": {"click": {}, "Click": {}}}, "actions.Click"),
    ],
)
def test_they_are_refused_side_by_side(tmp_path, settings, key):
    with pytest.raises(ConfigError, match=f"{key}: it differs from .* only in case"):
        _ = Shop(tmp_path, **settings).config


@pytest.mark.slow
def test_one_may_follow_the_other_or_stand_at_another_level(tmp_path):
    shop = Shop(tmp_path).trade(1)
    shop.build()
    shop.settings["features"] = {"item": {"Price": "numeric"}, "context": {"PRICE": "numeric"}}
    shop.settings["sources"]["shown"]["columns"] |= {"Price": "price * 2", "PRICE": "price"}
    shop.build(rebuild=True)
    units = shop.units()
    assert set(units["feature_PRICE"]) == {3}
    assert set(units.select(pl.col("items").explode())["items"].struct["feature_Price"]) == {6}
