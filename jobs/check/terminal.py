"""The findings of `check`, as text for a terminal."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from ctxunits.jobs.check.findings import Findings
from ctxunits.jobs.check.mistakes import joins_by_login
from ctxunits.jobs.check.sample import SourceSample
from ctxunits.pipelines.stages.days import describe_days
from ctxunits.schemas.config.base import format_duration
from ctxunits.schemas.tables import ACTION, FEATURE, KEPT, OTHER_USER, READ

ROWS_SHOWN = 3
_ITEMS_SHOWN = 8


def describe(found: Findings) -> str:
    lines = [*_sources(found), *_unit(found), *_outcomes(found)]
    lines += ["", *([f"Warning: {warning}" for warning in found.warnings] or ["No warnings."])]
    # A log's text must not reach the terminal as control codes.
    return "\n".join("".join(c if c.isprintable() else " " for c in line) for line in lines)


def _sources(found: Findings) -> Iterator[str]:
    yield f"Mapped rows{f' of {describe_days(found.days)}' if found.days else ''}"
    for name, source in found.sources.items():
        role = found.config.sources[name].role
        yield ""
        yield f"  {name} ({role}): {_count(source.read, 'row')} in {_count(source.files, 'file')}"
        for reason, count in source.set_aside.most_common():
            example = f", such as {source.examples[reason]}" if reason in source.examples else ""
            yield f"    set aside as {reason}: {count:,}{example}"
        yield from _span(source, found.config.timezone)
        yield from _table(source.rows.head(ROWS_SHOWN), found.config.timezone)


def _span(source: SourceSample, zone: str) -> Iterator[str]:
    if "time" in source.rows.columns and source.rows["time"].count():
        ends = source.rows.select(first=pl.min("time"), last=pl.max("time"))
        first, last = ends.select(_clock(pl.all(), zone)).row(0)
        yield f"    from {first} to {last}, {zone}"


def _unit(found: Findings) -> Iterator[str]:
    if found.unit is None:
        return
    unit, zone = found.unit, found.config.timezone
    described = [f"{key} {unit[key]}" for key in ("request_id", "user_id", "domain") if unit[key]]
    described += [
        f"{key.removeprefix(FEATURE)} {_cell(value)}"
        for key, value in unit.items()
        if key.startswith(FEATURE) and value is not None
    ]
    yield from ("", "A rebuilt unit", "", f"  {', '.join(described):.300}")
    shown, candidates = len(unit["items"]), len(unit["candidates"])
    yield f"  {_count(shown, 'shown item')}, {_count(candidates, 'candidate')}"
    items = pl.DataFrame(unit["items"][:_ITEMS_SHOWN], infer_schema_length=None)
    acted = pl.selectors.by_name([ACTION + action for action in found.config.actions]).is_not_null()
    features = pl.selectors.starts_with(FEATURE)
    yield from _table(items.select("position", "item_id", "time", features, acted), zone)


def _outcomes(found: Findings) -> Iterator[str]:
    users = "all users read" if found.one_in == 1 else f"about 1 user in {found.one_in}"
    yield from ("", f"Rows of {users}", "")
    for name, entries in found.ledger.items():
        if entries:
            words = {key: key for key in sorted(entries) if key not in (READ, KEPT)}
            if OTHER_USER in words and joins_by_login(found.config, name):
                words[OTHER_USER] = "matched across a login"
            elif OTHER_USER in words and found.config.has_links:
                words[OTHER_USER] = "matched a list of another id, as after a login"
            others = (f"{entries[key]:,} {said}" for key, said in words.items())
            joined = f"; join rate {found.join_rates[name]:.1%}" if name in found.join_rates else ""
            counts = ", ".join([f"{entries.get(KEPT, 0):,} of {entries[READ]:,} kept", *others])
            yield f"  {name}: {counts}{joined}"
    if found.delays:
        yield from ("", "From exposure until an action is known", "")
    for action, (median, most, nearly_all) in found.delays.items():
        window = format_duration(found.config.actions[action].window)
        yield (
            f"  {action}: median {median:,.0f} s, 90% {most:,.0f} s, 99% {nearly_all:,.0f} s; "
            f"its window is {window}"
        )
    yield from ("", "What can be trained", "")
    for name, head in found.heads.items():
        yield f"  {name}: {'yes' if head.trainable else 'no'}; {head.basis}"
    if found.aucs:
        (name, label), auc = max(found.aucs.items(), key=lambda pair: pair[1])
        yield from ("", f"The strongest lone feature is {name}: AUC {auc:.3f} for {label}.")


def _clock(times: pl.Expr, zone: str) -> pl.Expr:
    stamps = times.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(zone)
    return stamps.dt.strftime("%Y-%m-%d %H:%M:%S")


def _table(rows: pl.DataFrame, zone: str, width: int = 110) -> Iterator[str]:
    """Yields the lines of a table, whose columns go on below where a line is full."""
    times = pl.selectors.by_name("time", "outcome_time", "available_time", require_all=False)
    bands: list[list[str]] = []
    for column in rows.with_columns(_clock(times.as_expr(), zone)) if len(rows) else ():
        cells = [re.sub(f"^({FEATURE}|{ACTION})", "", column.name), *map(_cell, column.to_list())]
        longest = max(map(len, cells))
        if not bands or len(bands[-1][0]) + longest > width:
            bands.append(["  "] * len(cells))
        bands[-1] = [f"{line}  {c:<{longest}}" for line, c in zip(bands[-1], cells, strict=True)]
    for band in bands:
        yield from ("", *(line.rstrip() for line in band))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: Any) -> str:
    text = "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
