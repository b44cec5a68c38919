"""Finds the marks that a wrongly mapped column leaves on rows which still build."""

from collections.abc import Iterator

import polars as pl

from ctxunits.jobs.check.joins import nearest_before, overlap, share_of
from ctxunits.jobs.check.leaks import identifies
from ctxunits.jobs.check.sample import SourceSample
from ctxunits.pipelines.stages.rows import stack
from ctxunits.schemas.config import Config
from ctxunits.schemas.config.base import HOUR, SECOND
from ctxunits.schemas.tables import FEATURE, OTHER_USER, READ, Reason

_MOST = 0.5
_FEWEST = 10
"""Fewer rows, or lists, could be so by chance."""
_MOST_JOINED = 50_000
_KEYS = ("request_id", "user_id", "domain", "item_id")


def find_mistakes(
    config: Config,
    sources: dict[str, SourceSample],
    ledger: dict[str, dict[str, int]],
    units: pl.DataFrame,
    shown: pl.DataFrame,
) -> Iterator[str]:
    """Yields a warning for each. `shown` has the items of the targets among `units`."""
    for name in config.sources_of("exposures", "candidates", "actions"):
        read = ledger[name].get(READ, 0)
        if (repeats := ledger[name].get(Reason.DUPLICATE, 0)) > _MOST * read:
            yield (
                f"{repeats / read:.0%} of the rows of {name} are duplicates. Its item_id, "
                "request_id or time may be a coarser column, or `where` may be missing."
            )
        if ledger[name].get(OTHER_USER, 0) > _MOST * read and not joins_by_login(config, name):
            yield f"most rows of {name} name another user than their exposure. See its user_id."
    for name, source in config.sources.items():
        if not source.is_table and _are_dates(sources[name].rows, source.timezone, config):
            yield (
                f"every time of {name} is at midnight, so the order within a day is lost. Map a "
                "column that has the time of day."
            )
    yield from _missing_histories(units)
    yield from _identifiers(config, shown.join(units.select("unit", "user_id"), on="unit"))
    exposures = stack([sources[name].rows for name in config.sources_of("exposures")])
    for name in config.sources_of("actions"):
        yield from _spoilt_joins(config, name, sources[name].rows, exposures)


def joins_by_login(config: Config, name: str) -> bool:
    """Whether a login is the only way in which this source's rows can match another user's list."""
    return config.has_links and "request_id" not in config.sources[name].columns


def _are_dates(rows: pl.DataFrame, zone: str | None, config: Config) -> bool:
    if "time" not in rows.columns or rows["time"].count() < _FEWEST:
        return False
    times = rows["time"].drop_nulls()
    # An action's bare date stands for the last millisecond of its day.
    stamps = (times + (times % SECOND == SECOND - 1)).cast(pl.Datetime("ms", "UTC"))
    local = (stamps.dt.convert_time_zone(one) for one in ("UTC", zone or config.timezone))
    return any((one == one.dt.truncate("1d")).all() for one in local)


def _missing_histories(units: pl.DataFrame) -> Iterator[str]:
    targets = units.with_columns(first=pl.min("time").over("user_id")).filter("target")
    if len(targets) < _FEWEST:
        return
    named = targets.drop_nulls("user_id")
    if named.is_empty():
        yield "no list has a user, so no example has a history. Map user_id, if the logs have one."
    elif not (named["time"] > named["first"]).any():
        yield (
            "no user has an earlier unit, so no example has a history. user_id may be mapped to "
            "the id of a request or a row."
        )


def _identifiers(config: Config, shown: pl.DataFrame) -> Iterator[str]:
    for name, feature in config.features.declared.items():
        if feature.kind != "categorical":
            continue
        for key, owner in (("unit", "request"), ("user_id", "user")):
            if identifies(shown[FEATURE + name], shown[key]):
                yield (
                    f"the feature {name} is unique to a {owner}, so a model can only learn it by "
                    f"heart. Remove it, or map it as {owner}_id."
                )
                break


def _spoilt_joins(
    config: Config, name: str, actions: pl.DataFrame, shown: pl.DataFrame
) -> Iterator[str]:
    """Names the one key without which most of these actions would find an exposure."""
    if not all("time" in rows.columns and rows["time"].count() for rows in (actions, shown)):
        return
    source = config.sources[name]
    window = max(config.actions[one].window for one in actions["action"].unique())
    # Actions from days whose exposures were not read say nothing about the keys.
    near = actions.filter(pl.col("time").is_between(shown["time"].min(), shown["time"].max()))
    actions = (near if len(near) >= _FEWEST else actions).head(_MOST_JOINED)
    shared = [k for k in _KEYS if all(k in r.columns and r[k].count() for r in (actions, shown))]
    # Where its request fits, an action may name another user, as after a login.
    keys = [key for key in shared if key != "user_id" or "request_id" not in shared]
    if (actions := actions.drop_nulls(keys)).is_empty():
        return

    def share_without(key: str | None) -> float:
        by = [other for other in (shared if key == "request_id" else keys) if other != key]
        return share_of(nearest_before(actions, shown, by)["delay"] <= window) if by else 0

    if (with_all := share_without(None)) >= _MOST:
        return
    known = {key: overlap(actions[key], shown[key]) for key in keys}
    # An order that follows no exposure is no fault, so there only foreign values count.
    suspects = [key for key in keys if not (source.unmatched_domain and known[key])]
    shares = {key: share_without(key) for key in sorted(suspects, key=known.__getitem__)}
    pairs = actions.join(shown.unique(keys), on=keys, suffix="_shown")
    if not source.unmatched_domain and len(pairs) > max(_MOST, 2 * with_all) * len(actions):
        lag = pairs.select((pl.col("time") - pl.col("time_shown")).median()).item()
        yield (
            f"{len(pairs) / len(actions):.0%} of {name} would join but for their time, which is "
            f"usually {abs(lag) / HOUR:,.1f} h {'after' if lag > 0 else 'before'} the "
            "exposure's. See the sources' timezone and time columns, and the action's window."
        )
    elif shares and (best := max(shares.values())) > max(_MOST, 2 * with_all):
        key = next(key for key in shares if shares[key] > 0.9 * best)
        yield (
            f"{shares[key]:.0%} of {name} would join but for {key}, which is such as "
            f"{actions[key][0]:.40} there and {shown[key].drop_nulls()[0]:.40} in the exposures."
        )
