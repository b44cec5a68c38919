"""Gives each stream of rows its role, by how it joins one that is taken for exposures."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ctxunits.jobs.check.joins import overlap, share_of
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.clocks import find_time
from ctxunits.jobs.init.keys import IDS, NAMED, Keys
from ctxunits.jobs.init.links import Link, align, find_link, find_table_key
from ctxunits.jobs.init.streams import Stream
from ctxunits.jobs.init.views import Column
from ctxunits.schemas.config.base import SECOND
from ctxunits.schemas.config.sources import Role

_MOST_STARTS = 4
_TABLES: dict[str, Role] = {"item_id": "items", "user_id": "users", "request_id": "requests"}


@dataclass(frozen=True, eq=False)
class Part:
    """What a stream is taken for. With no role it is left out, and `evidence` says why."""

    stream: Stream
    role: Role | None
    keys: Keys
    evidence: str
    link: Link | None = None


def likely_starts(streams: list[Stream]) -> Iterator[Part]:
    """Yields the likeliest exposures under each of their mappings, and then the next likeliest."""
    first, *others = sorted(streams, key=_as_exposures, reverse=True)
    best = first.guesses[0]
    close = [keys for keys in first.guesses[1:] if keys.score > best.score - 3.5]
    starts = [(first, best), *((first, keys) for keys in close if "item_id" in keys.columns)]
    starts = starts[: _MOST_STARTS - 1]
    starts += [(other, other.guesses[0]) for other in others[:1] if _as_exposures(other)[0]]
    for stream, keys in starts:
        yield Part(stream, "exposures", keys, _about_lists(keys))


def assign_roles(streams: list[Stream], start: Part) -> list[Part]:
    shown, rest = _find_exposures(streams, start)
    if any(_shows_lists(part) for part in shown if part.role == "exposures"):
        # Beside a log of lists, one such as reviews would only add targets that nobody clicks.
        rest += [part.stream for part in shown if not _shows_lists(part)]
        shown = list(filter(_shows_lists, shown))
    exposures = [part for part in shown if part.role == "exposures"]
    rows, is_whole = rows_of(exposures), not any(part.stream.log.cut_short for part in exposures)
    lenders = {lent[0]: (lent[1], part) for part in shown if (lent := part.stream.requests)}
    parts = list(shown)
    for stream in rest:
        if stream in lenders:
            parts.append(_as_requests(stream, *lenders[stream]))
        else:
            parts += _beside(stream, exposures[0].keys, rows, is_whole and not stream.log.cut_short)
    return parts


def rows_of(parts: list[Part]) -> pl.DataFrame:
    return pl.concat([part.keys.rows for part in parts])


def _as_exposures(stream: Stream) -> tuple[float, ...]:
    keys = stream.guesses[0]
    return (
        "item_id" in keys.columns and keys.time is not None and not _is_named_action(stream),
        "item_id" in keys.columns or keys.names_someone,
        not _is_named_action(stream) and not hints.names_candidates(stream.name),
        keys.names_someone or hints.names_showing(stream.name),
        stream.size,
        hints.names_showing(stream.name),
    )


def _is_named_action(stream: Stream) -> bool:
    """Whether its name says so, and its rows do not show lists or labels of their own."""
    if not hints.action_named(stream.name) or hints.names_showing(stream.name):
        return False
    return (
        stream.guesses[0].list_length < 3
        or len(stream.guesses[0].view) < hints.FEW
        or any(other.size > stream.size for other in stream.others)
    )


def _about_lists(keys: Keys) -> str:
    if keys.list_length > 1.5:
        return f"its rows make lists of {keys.list_length:.1f} items on average"
    return "no larger log has rows that these follow"


def _shows_lists(part: Part) -> bool:
    keys = part.keys
    if keys.has_entry_times and "request_id" not in keys.columns:
        return False  # A list whose entries each have a time is someone's past.
    is_named = hints.names_showing(part.stream.name) or part.role == "candidates"
    return is_named or "position" in keys.columns or keys.list_length >= 2


def _find_exposures(streams: list[Stream], start: Part) -> tuple[list[Part], list[Stream]]:
    """Returns the streams of exposures and of candidates, and the others."""
    shown, rest = [start], []
    if "item_id" not in start.keys.columns:
        return shown, [stream for stream in streams if stream is not start.stream]
    for stream in sorted(streams, key=lambda stream: -stream.size):
        if stream is start.stream:
            continue
        keys = _named_alike(stream.guesses[0], start.keys)
        part = Part(stream, "exposures", keys, _about_lists(keys))
        is_log = "item_id" in keys.columns and keys.time and keys.names_someone
        if is_log and hints.names_candidates(stream.name):
            shown.append(replace(part, role="candidates", evidence=NAMED))
        elif not is_log or _is_named_action(stream) or not _shows_lists(part):
            rest.append(stream)
        elif pool := next((other for other in shown if _is_drawn_from(part, other)), None):
            evidence = f"the rows of {stream.name} are some of these, at the same moment"
            shown[shown.index(pool)] = replace(pool, role="candidates", evidence=evidence)
            shown.append(part)
        elif _is_other_surface(part, shown):
            shown.append(part)
        else:
            rest.append(stream)
    return shown, rest


def _named_alike(keys: Keys, first: Keys) -> Keys:
    """Returns the mapping with the first exposures' columns, wherever these rows have them too."""
    alike = Keys(keys.view, keys.time, dict(keys.columns), dict(keys.evidence))
    by_name = {one.name: one for one in keys.view.columns if not one.is_list}
    for key in (key for key in IDS if key in first.columns):
        if (column := by_name.get(first.columns[key].name)) and column is not alike.columns.get(
            key
        ):
            alike.columns = {k: one for k, one in alike.columns.items() if one is not column}
            alike.choose(key, column, "as in the first log of exposures")
    return alike


def _has_whole_lists(keys: Keys) -> bool:
    """Whether its lists are long, or count up. The clicks on a list do neither."""
    return keys.list_length >= 3 or keys.evidence.get("position", "").startswith("it counts")


def _is_drawn_from(part: Part, pool: Part) -> bool:
    if not _has_whole_lists(part.keys) or part.keys.list_length > 0.9 * pool.keys.list_length:
        return False
    link = find_link([part.keys.view], pool.keys.rows, is_whole=True)
    return link is not None and link.share > 0.7 and share_of(link.delays <= SECOND) > 0.5


def _is_other_surface(part: Part, shown: list[Part]) -> bool:
    if hints.names_showing(part.stream.name):
        return True
    rows = rows_of(shown)
    link = find_link([part.keys.view], rows, is_whole=True)
    is_known = any(overlap(part.keys.rows[key], rows[key]) > 0.1 for key in ("user_id", "item_id"))
    return is_known and _has_whole_lists(part.keys) and not (link and link.share > 0.7)


def _as_requests(stream: Stream, key: Column, borrower: Part) -> Part:
    """Maps the columns that the exposures took from this log."""
    flat = stream.views[0]
    keys = Keys(flat, find_time(flat))
    for column in flat.columns:
        if column is key:
            keys.choose("request_id", column, "it is unique here, and the exposures name it")
        for name, borrowed in borrower.keys.columns.items():
            if borrowed.is_borrowed and borrowed.field is column.field and name != "request_id":
                keys.choose(name, column, borrower.keys.evidence[name])
    return Part(stream, "requests", keys, f"it has one row for each list of {borrower.stream.name}")


def _beside(stream: Stream, first: Keys, shown: pl.DataFrame, is_whole: bool) -> Iterator[Part]:
    """Yields what a stream is that holds no exposures. A log of actions may be several."""
    link = find_link(stream.views, shown, is_whole)
    if link and link.by != "request_id" and len(link.keys.view) < 10:
        # So few rows may follow by chance. They count unless other logs are named as the actions.
        named = [other for other in stream.others if _is_named_action(other)]
        link = link if _is_named_action(stream) or not named or stream.named_kind() else None
    aligned = link.keys if link else _aligned(stream, shown)
    has = aligned.columns.keys() | ({"time"} if aligned.time else set())
    is_log = has >= {"item_id", "time"} and aligned.names_someone
    is_past = aligned.has_entry_times or len(aligned.view) < hints.FEW
    can_link = has >= {"user_id", "anonymous_id", "time"}
    # Where each user logs in once, a log of logins would also pass for a table of users.
    is_logins = can_link and (hints.names_logins(stream.name) or len(aligned.view.columns) == 3)
    if is_log and (kinds := stream.named_kind()):
        for part in stream.split(kinds):
            part.others = stream.others
            yield from _beside(part, first, shown, is_whole)
    elif link and not link.keys.has_entry_times:
        delay = np.median(link.delays.to_numpy()) / SECOND
        evidence = f"its rows follow exposures, usually by {delay:,.0f} s"
        yield Part(stream, "actions", link.keys, evidence, link)
    elif is_log and not link and _is_named_action(stream):
        yield Part(stream, "actions", aligned, f"{NAMED}; few rows read follow an exposure")
    elif not (is_log and is_past) and not is_logins and (table := _as_table(stream, first)):
        yield table
    elif is_log and has & {"user_id", "anonymous_id"}:
        yield Part(stream, "events", aligned, "it has the users and items, but answers no list")
    elif can_link:
        yield Part(stream, "links", aligned, "its rows name a user and a device together")
    else:
        lacking = next((key for key in ("item_id", "time") if key not in has), "user_id")
        yield Part(stream, None, aligned, f"it has no {lacking} that joins the exposures")


def _aligned(stream: Stream, shown: pl.DataFrame) -> Keys:
    return max((align(view, shown) for view in stream.views), key=lambda keys: len(keys.columns))


def _as_table(stream: Stream, shown: Keys) -> Part | None:
    keys = find_table_key(stream.views[0], stream.files, shown, not stream.log.cut_short)
    if keys is None:
        return None
    (key,) = keys.columns
    if key == "request_id":
        aligned = align(keys.view, shown.rows)
        for other in aligned.columns.keys() & {"user_id", "anonymous_id"}:
            keys.choose(other, aligned.columns[other], aligned.evidence[other])
    elif keys.time and not keys.time.columns[0].suggests("version"):
        keys.time = None  # A table's other times, such as a birthday, do not date the row.
    return Part(stream, _TABLES[key], keys, f"it has one row for each {key[:-3]}")
