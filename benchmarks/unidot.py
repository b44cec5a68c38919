from ctxunits.schemas.features import DOMAIN, ITEM_ID, Feature, FeatureSchema

TAAC = FeatureSchema(
    features=(
        ITEM_ID,
        *(Feature(f"item_{n}", "item", "categorical") for n in range(13)),
        DOMAIN,
        *(Feature(f"user_{n}", "user", "categorical") for n in range(12)),
        Feature("interests", "user", "ids", weighted=True),
        *(Feature(f"vector_{n}", "user", "vector", width=256) for n in range(2)),
    ),
    actions=("click",),
    domains=("a", "b", "c", "d"),
)
