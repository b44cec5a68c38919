"""What a sample says about a mapping: whether logs join, what can be trained, what may leak."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
import polars as pl

from ctxunits.jobs.check.joins import overlap
from ctxunits.jobs.check.leaks import lone_auc, tallies
from ctxunits.jobs.check.mistakes import find_mistakes
from ctxunits.jobs.check.sample import (
    MOST_READ,
    SourceSample,
    build_sample,
    newest_days,
    read_source,
)
from ctxunits.pipelines.sources import Arrivals, verify_columns
from ctxunits.pipelines.sources.values import is_blank
from ctxunits.pipelines.stages.nesting import conform, table_schema
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ACTION, FEATURE, KEPT, MASKED, MISPLACED, READ, Reason

SUSPICIOUS_AUC = 0.9
_POOR_JOIN_RATE = 0.5
_MANY_REJECTED = 0.01


@dataclass(frozen=True)
class Head:
    trainable: bool
    basis: str
    """The labels that it would learn from, or what is lacking."""


@dataclass(frozen=True)
class Findings:
    config: Config
    days: list[date] | None
    """The days that were read, if not all."""
    sources: dict[str, SourceSample]
    one_in: int
    """What follows is measured on about one user in this many."""
    ledger: dict[str, dict[str, int]]
    """For each log, what became of those of the sample's rows that the reader passed."""
    unit: dict[str, Any] | None
    """One rebuilt unit, as a row of the units table."""
    join_rates: dict[str, float]
    """For each source of actions, the share that found an exposure within their window."""
    delays: dict[str, tuple[float, ...]]
    """For each action, the seconds from exposure until it is known: median, 90th and 99th.

    A label in the exposure row has none, unless the row says when it was known."""
    positives: dict[str, int]
    """For each action, the shown items that got it, whether or not their window has closed."""
    heads: dict[str, Head]
    aucs: dict[tuple[str, str], float]
    """By feature and label: the AUC of that feature alone."""
    tallies: dict[str, str]
    """For each static feature that goes with a label like a count of it, that label."""
    empty_features: tuple[str, ...]
    domains: frozenset[str]
    mistakes: tuple[str, ...]
    """The signs of a wrong marker, or of a key or a feature that is mapped to the wrong column."""

    @property
    def warnings(self) -> list[str]:
        return list(_warnings(self))


def check(config: Config, sample_rows: int = 300_000, most_read: int = MOST_READ) -> Findings:
    """Builds the units of as many users as have about `sample_rows` exposure and candidate rows.

    Reading a source stops once it has given `most_read` rows.
    """
    verify_columns(config)
    days = newest_days(config)
    sources = {name: read_source(config, name, days, most_read) for name in config.sources}
    sample, matched, one_in = build_sample(config, sources, days, sample_rows)

    ledger = _by_source(sample.ledger, config)
    units = pl.DataFrame(conform(sample.units, table_schema(config))).with_row_index("unit")
    targets = units.filter("target")
    shown, candidates = _flat(targets, "items"), _flat(targets, "candidates")
    seen = shown.select("unit", "item_id", shown=True)
    candidates = candidates.join(seen, on=["unit", "item_id"], how="left").with_columns(
        pl.col("shown").fill_null(False)
    )
    frames = (units, _flat(units, "items"), candidates)
    return Findings(
        config,
        days,
        sources,
        one_in,
        ledger,
        _telling_unit(targets, config),
        _join_rates(config, _by_source(matched, config)),
        _delays(shown, config),
        {action: shown[ACTION + action].count() for action in config.actions},
        _heads(shown, candidates, config),
        _aucs(shown, candidates, config),
        _tallies(shown.join(units.select("unit", "user_id"), on="unit"), config),
        tuple(name for name in config.features.declared if _is_empty(FEATURE + name, frames)),
        frozenset(units["domain"].unique()),
        (*_never_complete(config), *find_mistakes(config, sources, ledger, units, shown)),
    )


def _by_source(entries: pl.DataFrame, config: Config) -> dict[str, dict[str, int]]:
    ledger: dict[str, dict[str, int]] = {name: {} for name in config.sources}
    for name, entry, rows in entries.group_by("source", "entry").agg(pl.sum("rows")).rows():
        ledger[name][entry] = rows
    return ledger


def _never_complete(config: Config) -> Iterator[str]:
    for name, source in config.sources.items():
        if (source.marker or source.min_files) and (
            why := Arrivals(config, name).why_never_complete()
        ):
            yield why


def _flat(units: pl.DataFrame, lists: str) -> pl.DataFrame:
    """Returns a row for each item or candidate, with its unit's features."""
    rows = units.select("unit", pl.selectors.starts_with(FEATURE), lists)
    return rows.explode(lists, empty_as_null=False, keep_nulls=False).unnest(lists)


def _is_empty(column: str, frames: tuple[pl.DataFrame, ...]) -> bool:
    return all(frame[column].is_null().all() for frame in frames if column in frame.columns)


def _telling_unit(targets: pl.DataFrame, config: Config) -> dict[str, Any] | None:
    """Returns the unit to show: the earliest with the main action, if any has it."""
    main = pl.element().struct.field(ACTION + config.action_names[0]).is_not_null()
    ordered = targets.sort(~pl.col("items").list.eval(main).list.any(), "time", "request_id")
    return ordered.row(0, named=True) if len(ordered) else None


def _join_rates(config: Config, ledger: dict[str, dict[str, int]]) -> dict[str, float]:
    rates = {}
    for name in config.sources_of("actions"):
        if (entries := ledger[name]).get(READ):
            rates[name] = (entries.get(KEPT, 0) + entries.get(Reason.DUPLICATE, 0)) / entries[READ]
    return rates


def _delays(shown: pl.DataFrame, config: Config) -> dict[str, tuple[float, ...]]:
    exposures = config.sources_of("exposures").values()
    untimed = {name for one in exposures if "label_time" not in one.columns for name in one.labels}
    delays = {}
    for action in config.actions:
        seconds = ((shown[ACTION + action] - shown["time"]) / 1000).drop_nulls()
        if len(seconds) and action not in untimed:
            delays[action] = tuple(np.quantile(seconds.to_numpy(), (0.5, 0.9, 0.99)).tolist())
    return delays


def _heads(shown: pl.DataFrame, candidates: pl.DataFrame, config: Config) -> dict[str, Head]:
    heads = {}
    for action in config.actions:
        labels = shown.filter(~pl.col(MASKED + action))[ACTION + action].is_not_null()
        basis = f"{labels.sum():,} of {len(labels):,} shown items got it"
        if masked := len(shown) - len(labels):
            basis += f"; {masked:,} more wait for their window to close"
        heads[action] = Head(labels.n_unique() == 2, basis)
    placed, timed = (shown[name].count() for name in ("position", "delay"))
    heads["position head"] = Head(
        shown["position"].drop_nulls().n_unique() > 1,
        f"{placed:,} of {len(shown):,} shown items have a position",
    )
    heads["exposure head"] = Head(
        candidates["shown"].n_unique() == 2,
        f"{candidates['shown'].sum():,} of {len(candidates):,} candidates were shown"
        if len(candidates)
        else "it needs a source of candidates",
    )
    heads["delay head"] = Head(timed > 0, f"{timed:,} shown items have a timed action after them")
    return heads


def _aucs(
    shown: pl.DataFrame, candidates: pl.DataFrame, config: Config
) -> dict[tuple[str, str], float]:
    labelled = {"exposure": candidates.with_columns(label="shown")}
    for action in config.actions:
        closed = shown.filter(~pl.col(MASKED + action))
        labelled[action] = closed.with_columns(label=pl.col(ACTION + action).is_not_null())
    inputs = [name for name, feature in config.features.declared.items() if not feature.outcome]
    return {
        (name, label): auc
        for label, rows in labelled.items()
        for name in inputs
        if not _is_empty(FEATURE + name, (rows,))
        if (auc := lone_auc(rows[FEATURE + name], rows["label"], rows["unit"] % 2 == 0)) is not None
    }


def _tallies(shown: pl.DataFrame, config: Config) -> dict[str, str]:
    """Looks only at static features, since no other reaches the time before its export."""
    return {
        name: action
        for source in config.sources_of("items", "users").values()
        for name in source.static or ()
        if config.features.declared[name].kind == "numeric"
        for action in config.actions
        if tallies(
            shown[FEATURE + name], shown[ACTION + action].is_not_null(), shown[source.table_key]
        )
    }


def _about_empty_features(found: Findings) -> Iterator[str]:
    """Yields one warning for all those of a table, with the cause, and one for each other."""
    config, empty = found.config, list(found.empty_features)
    logs = [one.rows for name, one in found.sources.items() if not config.sources[name].is_table]
    for name, source in config.sources_of("items", "users").items():
        table, key = found.sources[name].rows, source.table_key
        lost = [one for one in empty if not _is_empty(FEATURE + one, (table,))]
        if not lost:
            continue
        if not any(overlap(rows[key], table[key]) for rows in logs if key in rows.columns):
            cause = f"the logs have no {key} that was read from {name}. Compare the mapped rows."
        elif lost := [one for one in lost if one not in (source.static or ())]:
            cause = (
                f"{name} is newer than those logs. List the features that never change under "
                f"sources.{name}.static. The others count only from each export on."
            )
        else:
            continue
        yield f"no unit of the sample has a value for {', '.join(lost)}, since {cause}"
        empty = [one for one in empty if one not in lost]
    for name in empty:
        yield f"the feature {name} has no value in any unit of the sample."


def _warnings(found: Findings) -> Iterator[str]:
    yield from found.mistakes
    for (name, label), auc in found.aucs.items():
        if auc >= SUSPICIOUS_AUC:
            yield (
                f"{name} alone predicts {label} with AUC {auc:.3f}. If it is measured after the "
                "item is shown, remove it or declare it with `outcome: true`."
            )
    for name, label in found.tallies.items():
        yield (
            f"{name} goes with {label} like a count of it, and `static` lets it reach the days "
            "that it counts. Take it out of `static`, unless it never changes."
        )
    for name, rate in found.join_rates.items():
        # With `unmatched_domain`, matching nothing is expected.
        if rate < _POOR_JOIN_RATE and not found.config.sources[name].unmatched_domain:
            yield (
                f"only {rate:.0%} of {name} found an exposure. Compare the ids and times of the "
                "mapped rows above, and the action's window."
            )
    for name, source in found.sources.items():
        expected = source.set_aside[Reason.FILTERED] + source.set_aside[Reason.NOTHING_SHOWN]
        rejected = source.set_aside.total() - expected
        if not len(source.rows):
            yield f"{name} gave no rows."
        elif rejected > _MANY_REJECTED * (rejected + len(source.rows)):
            yield f"{rejected:,} rows of {name} were rejected on reading."
        users = source.rows.get_column("user_id", default=pl.Series(dtype=pl.String)).drop_nulls()
        if len(nobody := users.filter(is_blank(users))):
            yield (
                f"{len(nobody):,} rows of {name} have a user such as {nobody[0]}. If that means "
                "none, list it under null_ids, or they share one history."
            )
        if source.cut_short:
            yield f"only the start of {name} was read, so its join rate may seem too low."
        if misplaced := found.ledger[name].get(MISPLACED):
            yield f"{misplaced:,} rows of {name} have another position than their exposure."
    for name in found.config.sources_of("requests"):
        if late := found.ledger[name].get(Reason.OUTSIDE_WINDOW):
            yield (
                f"{late:,} rows of {name} are stamped after what they showed, and so give it no "
                "user or context. Map the time at which a request began."
            )
    named = {*found.config.targets.history_only, *found.config.history.domain_caps}
    for domain in sorted(named - found.domains):
        yield f"the config names the domain {domain}, which no unit of the sample has."
    yield from _about_empty_features(found)
    main = found.config.action_names[0]
    if not found.heads[main].trainable:
        yield f"the main label, {main}, cannot be trained: {found.heads[main].basis}."
