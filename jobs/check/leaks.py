"""Measures what one feature gives away: the label, or whose row it is."""

import polars as pl

from ctxunits.jobs.check.joins import share_of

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


def tallies(feature: pl.Series, label: pl.Series, ids: pl.Series) -> bool:
    """Whether a number that describes each id goes with the label as a count or a rate of it would.

    A total may also cover other days and users. Then it follows the label's count more loosely, but
    is still whole, widely spread and never below it.
    """
    value, count = pl.col("value"), pl.col("count")
    rows = pl.DataFrame({"id": ids, "value": feature.cast(pl.Float64), "label": label}).drop_nulls()
    each = rows.group_by("id").agg(value.last(), count=pl.sum("label"), rate=pl.mean("label"))
    if min(len(each), int(each["count"].sum())) < _LEAST_OF_A_CLASS:
        return False
    with_count, with_rate, is_spread = each.select(
        *(pl.corr(value, by, method="spearman").fill_nan(0).alias(by) for by in ("count", "rate")),
        spread=value.quantile(0.9) >= 3 * value.quantile(0.1),
    ).row(0)
    covers = share_of(each.select((value >= count) & (value % 1 == 0)).to_series()) > 0.95
    is_total = covers and is_spread and with_count >= max(0.5, 3.7 / len(each) ** 0.5)
    return bool(is_total or max(abs(with_count), abs(with_rate)) >= 0.9)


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
