"""Measures what one feature gives away: the label, or whose row it is."""

import polars as pl

_BINS = 64
_LEAST_OF_A_CLASS = 20


def lone_auc(feature: pl.Series, label: pl.Series, fold: pl.Series) -> float | None:
    """Returns the AUC of the label's rate by value, learnt on one fold and scored on the other.

    Scoring apart keeps a feature with many values from seeming to know the label by heart. None
    where either class is too rare to tell.
    """
    positives = int(label.sum())
    negatives = len(label) - positives
    if min(positives, negatives) < _LEAST_OF_A_CLASS:
        return None
    rows = pl.DataFrame({"value": _binned(feature), "label": label, "fold": fold})
    prior = positives / len(label)
    rates = rows.group_by("value", fold=~pl.col("fold")).agg(
        rate=(pl.col("label").sum() + prior) / (pl.len() + 1)
    )
    scored = rows.join(rates, on=["value", "fold"], how="left", nulls_equal=True)
    ranks = scored["rate"].fill_null(prior).rank().filter(scored["label"])
    return (float(ranks.sum()) - positives * (positives + 1) / 2) / (positives * negatives)


def identifies(feature: pl.Series, key: pl.Series) -> bool:
    """Whether nearly every key has one value of the feature, and no other key has that value."""
    pairs = pl.DataFrame({"value": feature, "key": key}).drop_nulls().unique()
    fewest = min(pairs["value"].n_unique(), pairs["key"].n_unique())
    return fewest >= _LEAST_OF_A_CLASS and fewest >= 0.95 * len(pairs)


def _binned(feature: pl.Series) -> pl.Series:
    if feature.dtype == pl.List(pl.Float32):
        return feature.is_null()  # A vector can give the label away only by being there.
    if feature.dtype.is_float():
        return feature.rank("min").cast(pl.Int64) * _BINS // (len(feature) + 1)
    return feature.list.join("\0") if isinstance(feature.dtype, pl.List) else feature
