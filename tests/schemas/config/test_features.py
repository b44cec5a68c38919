import pytest

from ctxunits.schemas.config.features import Features
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature
from tests.pipelines.features.drawn import config_with


def test_short_and_long_forms_give_the_schema():
    features = Features.model_validate(
        {
            "item": {"price": "numeric", "watched": {"kind": "numeric", "outcome": True}},
            "context": {"query": {"kind": "text", "token": "intent"}, "device": "categorical"},
            "user": {
                "taste": {"kind": "vector", "width": 4},
                "tags": {"kind": "ids", "weights": "w"},
            },
            "derived": False,
        }
    )
    schema = features.to_schema(["click"], ["search", "feed"])
    assert schema.features == (
        ITEM_ID,
        DOMAIN,
        Feature("price", "item", "numeric"),
        Feature("watched", "item", "numeric", outcome=True),
        Feature("query", "context", "text", token="intent"),
        Feature("device", "context", "categorical"),
        Feature("taste", "user", "vector", width=4),
        Feature("tags", "user", "ids", weighted=True),
    )
    assert schema.context_tokens == ("intent", "request")
    assert schema.domains == ("feed", "search")


def test_derived_features_are_on_by_default():
    schema = Features.model_validate({"item": {"category": "categorical"}}).to_schema(["click"])
    assert {feature.name: feature.width for feature in schema.features[3:]} == {
        "local_hour": 1,
        "local_weekday": 1,
        "user_activity": 19,
        "item_statistics": 3,
        "history_of_item_id": 3,
        "history_of_category": 3,
    }


@pytest.mark.parametrize("derived", [False, {}, {"activity": False, "delay_horizon": "2h"}])
def test_a_dumped_section_loads_as_itself(derived):
    features = Features.model_validate({"item": {"title": "text"}, "derived": derived})
    assert Features.model_validate(features.model_dump(mode="json")) == features


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"item": {"a": "number"}}, r"features\.item\.a\.kind: "),
        ({"item": {"a": "vector"}}, r"features\.item\.a\.width: a vector needs its length"),
        ({"item": {"a": {"kind": "text", "weights": "w"}}}, r"item\.a\.weights: only an id list"),
        ({"item": {"a": {"kind": "text", "token": "t"}}}, r"item\.a\.token: only a context"),
        ({"user": {"a": {"kind": "numeric", "outcome": True}}}, r"user\.a\.outcome: only an item"),
        ({"item": {"a": "text"}, "user": {"a": "text"}}, r"user\.a: it is also a feature of item"),
        ({"context": {"local_hour": "numeric"}}, r"context\.local_hour: this name is taken"),
        ({"derived": {"history_counts": ["brand"]}}, r"derived\.history_counts: brand must"),
        ({"derived": {"item_statistics": {"period": "2d"}}}, r"item_statistics\.period: .* 1d"),
        ({"derived": {"item_statistics": {"window": "1h"}}}, r"item_statistics\.window: .* period"),
        ({"derived": {"activity": {"window": "1h"}}}, r"derived\.activity\.window: unknown key"),
        ({"derived": {"delay_horizon": "soon"}}, r"derived\.delay_horizon: 'soon' is not a dur"),
    ],
)
def test_a_wrong_key_is_named(features, message):
    with pytest.raises(ConfigError, match=message):
        config_with(features)
